#!/usr/bin/env bash
# Runs a suite of experiments, here or on Slurm, and then the report. Written for bash 3.2, which macOS ships:
# no associative arrays, no `wait -n`, and no `set -u`, under which an empty array is an error there.
# shellcheck disable=SC2317,SC2329  # several functions are called through eval or trap
set -eo pipefail

usage() {
  cat <<'TEXT'
bash benchmark.sh [SUITE] [OPTIONS] [-- FLAGS FOR EVERY SCRIPT]

Suites:
  quick       (default) 4 methods x the paper's 4 Hunter tasks x 6 seeds, quick preset
  ablations   Fig. 6, Fig. 7 and Table 2, 3 seeds, quick preset; shares the full method's runs with `quick`
  paper       both of those with the paper's preset and 12 seeds
  crafter     4 methods, 2 ablations and random play: crafter preset, 1M steps, 3 seeds (--preset paper: 25M, 12)
  focus       FOCUS, its baselines, and OCARL at equal steps; 3 seeds
  robot       FOCUS, APT, random exploration and learning from scratch on FetchPush; 3 seeds
  smoke       every script for games and the report, for a moment each

Options (lists are separated by commas or spaces):
  --methods LIST   ocarl, rrl, smorl, cnn, no-ocap, no-ocmr, drop (Fig. 6), modules (Table 2); for crafter also
                   random; for focus: focus, detector (its masks from SPACE), random, dreamer, ocarl; for robot:
                   focus, apt, random, scratch.
                   Also the path of a script of your own, copied from ours. Between commas, a method may carry
                   flags: --methods "ocarl,ocarl --ent-coef 0.06,ideas/my_ppo.py --width 64"
  --tasks LIST     such as Z1C1,Z4C0-Z0C4, or whole env ids
  --seeds LIST     such as 1,2,3 or 1-12
  --steps N        steps of training, such as 1e6
  --preset NAME    quick, paper or crafter, in place of the suite's
  --jobs N         runs at a time; by default one a core, and at most four a GPU
  --out DIR        where each suite gets its folder; by default runs/benchmark
  --dry-run        list the commands and run nothing
  --slurm          submit a job array, and the report as a dependent job
  --sbatch OPTION  pass one option to sbatch for the array, such as --sbatch --gres=gpu:1; may be repeated.
                   It overrides the time, memory and CPUs that are asked for by default

The same command again skips finished runs and resumes the others. $PYTHON chooses the interpreter.
TEXT
}

die() {
  echo "benchmark.sh: $*" >&2
  exit 2
}

quoted() { # words -> one line that the shell reads back as those words
  local line
  line=$(printf '%q ' "$@")
  printf '%s' "${line% }"
}

checksum() { quoted "$@" | cksum | cut -d ' ' -f 1; }

# ------------------------------------------------------------------------------------------------------- Running a job

# step FOLDER COMMAND...: unless FOLDER has its result, run the command for it. A job is a chain of steps.
step() {
  local folder=$1
  shift
  [ ! -f "$folder/result.json" ] || return 0
  if [ -n "$dry_run" ]; then
    quoted "$@" && echo
    return
  fi
  mkdir -p "$folder"
  OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$@" >>"$folder/log.txt" 2>&1 </dev/null || return
  # --eval-only answers inside the folder of the run that it was asked about.
  [ -f "$folder/result.json" ] || mv "$(sed -n 's/^Wrote //p' "$folder/log.txt" | tail -n 1)" "$folder/result.json"
}

run_job() {
  trap 'exit 143' TERM # takes effect once the script, which gets the signal too, has saved and gone
  eval "$1"
}

# conclude REPORT_COMMAND JOB...: write the report, then name each job's first step that has no result.
conclude() {
  local status=0 job
  eval "$1" || status=1
  shift
  step() {
    [ ! -f "$1/result.json" ] || return 0
    echo "FAILED: $(basename "$1"); see $1/log.txt" >&2
    [ ! -f "$1/log.txt" ] || tail -n 1 "$1/log.txt" | sed 's/^/  /' >&2
    return 1
  }
  for job in "$@"; do eval "$job" || status=1; done
  exit "$status"
}

# ---------------------------------------------------------------------------------------------------- Reading the options

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-$(command -v python || command -v python3 || echo python)}
suite='' methods='' tasks='' seeds='' steps='' preset='' slots='' out=runs/benchmark dry_run='' slurm=''
sbatch_options=() extra=()
largest_array=1000 # Slurm's default limit; beyond it, a task of the array runs several jobs in turn
while [ $# -gt 0 ]; do
  case $1 in
    --[a-z]*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
  esac
  case $1 in
    --methods | --tasks | --seeds | --steps | --preset | --jobs | --out | --sbatch)
      [ -n "${2//[ ,]/}" ] || die "$1 needs a value"
      case $1:$2 in --sbatch:*) ;; *:--*) die "$1 needs a value" ;; esac
      case $1 in
        --methods) methods=$2 ;;
        --tasks) tasks=${2//,/ } ;;
        --seeds) seeds=${2//,/ } ;;
        --steps) steps=${2//_/} ;;
        --preset) preset=$2 ;;
        --jobs) slots=$2 ;;
        --out) out=${2%/} ;;
        --sbatch)
          if [[ $2 =~ ^(-[-A-Za-z]+)\ +(.+)$ ]]; then # "-A proj"
            sbatch_options+=("${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}")
          elif [[ $2 =~ ^(-[AcCGpqt]|--(account|partition|qos|time|mem|gres|gpus))$ && ${3:--} != -* ]]; then # -A proj
            sbatch_options+=("$2" "$3") && shift
          else
            sbatch_options+=("$2")
          fi
          ;;
      esac
      shift
      ;;
    --dry-run) dry_run=1 ;;
    --slurm) slurm=1 ;;
    --slurm-job | --slurm-report) # what Slurm runs: the list's first line is the report, and the others are the jobs
      lines=()
      while IFS= read -r line; do lines+=("$line"); done <"$2"
      [ "$1" = --slurm-job ] || conclude "${lines[@]}"
      status=0
      for ((i = SLURM_ARRAY_TASK_ID; i < ${#lines[@]}; i += largest_array)); do run_job "${lines[i]}" || status=$?; done
      exit "$status"
      ;;
    -h | --help) usage && exit ;;
    --) extra=("${@:2}") && break ;;
    -*) die "unknown option $1 (see --help; flags for the scripts go after --)" ;;
    *) [ -z "$suite" ] || die "one suite at a time, not $suite and $1 (quote a list, or use commas)" && suite=$1 ;;
  esac
  shift
done

comparison="ocarl rrl smorl cnn" ablations="no-ocap no-ocmr drop modules"
known="$comparison $ablations" default_tasks="Z1C0-Z0C1 Z1C1 Z4C0-Z0C4 Z4C4" default_seeds=1-3 default_steps=''
case ${suite:=quick} in
  quick) default_methods=$comparison default_seeds=1-6 ;;
  ablations) default_methods="ocarl $ablations" ;;
  paper) default_methods=$known preset=${preset:-paper} default_seeds=1-12 ;;
  crafter)
    known="$comparison no-ocap no-ocmr random" default_tasks=Crafter-v0
    case ${preset:=crafter} in
      paper) default_methods="ocarl rrl smorl random" default_seeds=1-12 default_steps=25000000 ;;
      quick) default_methods="ocarl rrl smorl random" default_seeds=1-2 default_steps=307200 ;;
      *) default_methods=$known default_steps=1000000 ;;
    esac
    ;;
  focus)
    default_methods="focus detector random dreamer ocarl" known=$default_methods default_tasks=Z4C4
    default_steps=128000
    [ "$preset" != paper ] || default_steps=1050000
    ;;
  robot)
    default_methods="focus apt random scratch" known=$default_methods default_tasks=gymnasium_robotics:FetchPush-v4
    ;;
  smoke) default_methods="$known space focus" known=$default_methods default_tasks="Z1C1 Z4C4" default_seeds=1 default_steps=4096 ;;
  *) die "unknown suite $suite: choose quick, ablations, paper, crafter, focus, robot or smoke" ;;
esac

set -f # lists are split into words below, and must not match file names
case ${preset:=quick} in quick | paper | crafter) ;; *) die "--preset $preset is not quick, paper or crafter" ;; esac
[ "$preset" != crafter ] || [[ " $known " != *" focus "* ]] || die "the $suite suite runs FOCUS, which has no crafter preset"
method_list=() flag_list=() stems=" ocarl_ppo rrl_ppo smorl_ppo cnn_ppo focus_dreamer focus_continuous space_pretrain " paths=$'\n'
add_method() { # a name of ours, or the path of a script
  local method=$1 stem
  if [[ $method = *.py ]]; then
    method=${method/#\~\//$HOME/}
    [ -f "$method" ] || die "there is no script $method"
    method="$(cd "$(dirname "$method")" && pwd)/$(basename "$method")" stem=$(basename "$method" .py)
    if [[ $method != "$here/$stem.py" && $paths != *$'\n'"$method"$'\n'* ]]; then
      [[ $stems != *" $stem "* ]] || die "two scripts are called $stem.py, and would share their results: rename $method"
    fi
    stems="$stems$stem " paths="$paths$method"$'\n'
  else
    [[ " $known " = *" $method "* ]] || die "the $suite suite has no method $method: choose from $known, or a script.py"
  fi
  method_list+=("$method") flag_list+=('')
}
IFS=, read -r -a items <<<"${methods:=$default_methods}"
for item in "${items[@]}"; do # methods, and then flags for the last of them
  item=" $item" && names=${item%% --*} && flags=${item#"$names"}
  read -r names <<<"$names"
  [ -n "$names" ] || [ -z "$flags" ] || die "--methods has flags without a method:$flags"
  if [ -f "$names" ] && [[ $names = *.py ]]; then add_method "$names"; else for name in $names; do add_method "$name"; done; fi
  [ -z "$flags" ] || flag_list[${#flag_list[@]} - 1]=$flags
done
[[ ${slots:-1} =~ ^[1-9][0-9]{0,3}$ ]] || die "--jobs $slots is not a whole number from 1 to 9999"
[ ${#sbatch_options[@]} = 0 ] || [ -n "$slurm" ] || die "--sbatch needs --slurm"
if [ -n "$steps" ]; then
  [[ $steps =~ ^[1-9][0-9]*(\.[0-9]+)?([eE][0-9])?$ ]] || die "--steps $steps is not a number such as 300000 or 1e6"
  steps=$(LC_ALL=C awk "BEGIN { printf \"%.0f\", $steps }")
fi
all_seeds=''
for range in ${seeds:-$default_seeds}; do
  if ! [[ $range =~ ^[0-9]{1,9}(-[0-9]{1,9})?$ ]]; then die "--seeds $range is not a number or a range such as 1-12"; fi
  first=$((10#${range%-*})) last=$((10#${range#*-}))
  ((first <= last && last - first < 1000)) || die "--seeds $range must rise, by less than 1,000"
  for ((seed = first; seed <= last; seed++)); do all_seeds="$all_seeds $seed"; done
done
# The games themselves check and spell their ids, and name their folders. This also shows at once whether the packages
# are installed. The answer is a NAME=ID for each task; whatever a game prints is not part of it.
# shellcheck disable=SC2086
named_tasks=$("$python" -c 'import importlib, os, re, sys
sys.path.insert(0, sys.argv[1])
answer = os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
try:
    import hunter_env
except ImportError as error:
    sys.exit(f"{sys.executable}: {error}. Install requirements.txt, or set PYTHON")
try:
    tasks = [hunter_env.canonical_id(re.sub(r"^(?=Z\d)", "Hunter-", task)) for task in sys.argv[3:]]
    if sys.argv[2] == "robot":
        tasks = map(importlib.import_module("focus_continuous").full_id, tasks)
    names = {}
    for task in dict.fromkeys(tasks):
        if sys.argv[2] == "robot":
            importlib.import_module("focus_continuous").make_task(task).close()
        else:
            hunter_env.count_actions(task)
        name = hunter_env.distinct_name(task)
        if names.setdefault(name.lower(), task) != task:
            sys.exit(f"{names[name.lower()]} and {task} would share a folder: give each an --out of its own")
        os.write(answer, os.fsencode(f"{name}={task} "))
except hunter_env.GameError as error:
    sys.exit(str(error))' "$here" "$suite" ${tasks:-$default_tasks}) || exit 2
all_tasks=''
for named in $named_tasks; do all_tasks="$all_tasks ${named#*=}"; done

# ------------------------------------------------------------------------------------------------------ Making the list

# Runs with other settings get other folders, so that they never collide with the suite's own.
suffix='' usual_preset=quick
[ "$suite" != paper ] || usual_preset=paper
[ "$preset" = "$usual_preset" ] || suffix="__$preset"
[ "${steps:-$default_steps}" = "$default_steps" ] || suffix="${suffix}__$steps-steps"
# The focus suite's quick runs had 64,000 steps at commit 5060b85, and their folders are named by that.
first_steps=${steps:-64000} first_suffix=''
[ "$first_steps" = 64000 ] || first_suffix="__$steps-steps"
if [ ${#extra[@]} != 0 ]; then
  suffix="${suffix}__$(checksum "${extra[@]}")"
  first_suffix="${first_suffix}__$(checksum "${extra[@]}")"
fi
steps=${steps:-$default_steps}

gpus=()
if [ -z "$slurm" ]; then
  visible=${CUDA_VISIBLE_DEVICES-$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+$' || true)}
  for gpu in ${visible//,/ }; do [ "$gpu" = -1 ] || gpus+=("$gpu"); done
fi

jobs=() names=() to_check=() listed=$'\n' finished=0 seconds=0 longest=0 have_random=''

holds() { grep -aqsF -- "$2" "$1/result.json" "$1/checkpoint.pt"; } # FOLDER TEXT

explored_in() { # FOLDER STEPS -> the --explore of the run there. Fails unless there is one with that many steps.
  [ -d "$1" ] && "$python" -c 'import json, pathlib, sys
result = pathlib.Path(sys.argv[1], "result.json")
if result.exists():
    args = json.loads(result.read_bytes())["args"]
else:
    import torch
    args = torch.load(result.with_name("checkpoint.pt"), "cpu")["args"]
print(args.get("explore", ""))
sys.exit(args["total_timesteps"] != int(sys.argv[2]))' "$@" 2>/dev/null
}

# training SCRIPT VARIANT FLAGS...: sets `folder`, `chain` and `cost` for the current method, task and seed.
training() {
  local script=$1 variant=$2 home=$suite path="$here/$1.py" launch=("$python") speed flags ending older
  local steps=$steps explore='' begun
  shift 2
  if [[ $script = *.py ]]; then # the user's own, which must find hunter_env.py
    path=$script script=$(basename "$script" .py)
    launch=(env "PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}" "$python")
  fi
  [ "$suite" != ablations ] || [ -n "$variant" ] || home=quick
  ending="__${script}__$seed${variant:+__$variant}$own_suffix"
  folder="$out/$home/$task_name$ending$suffix"
  older="$out/$home/${task//[^A-Za-z0-9_.-]/_}$ending${suffix#__quick}" # where commit 5060b85 kept this run
  if [ ! -d "$folder" ] && [ -d "$older" ] && holds "$older" "$task" && holds "$older" "$preset"; then folder=$older; fi
  if [ "$suite:$preset" = focus:quick ]; then
    case $method:$task in focus:Hunter-*C[1-9]* | detector:Hunter-*C[1-9]*) explore=cow ;; esac
    older=${folder%"$suffix"}$first_suffix
    if begun=$(explored_in "$older" "$first_steps"); then folder=$older steps=$first_steps explore=$begun; fi
  fi
  flags=(--env-id "$task" --preset "$preset" --seed "$seed" ${steps:+--total-timesteps "$steps"} "$@")
  [ -z "$explore" ] || flags+=(--explore "$explore")
  [ "$suite:$preset" != focus:quick ] || flags+=(--eval-every 6400) # OCARL's curve needs as many points
  [ "$suite" != smoke ] || flags+=(--eval-episodes 10 --eval-every 2048)
  [ -n "$slurm" ] || [ ${#gpus[@]} -gt 0 ] || flags+=(--device cpu)
  flags+=(--run-dir "$folder" "${extra[@]}" "${own_flags[@]}")
  chain="step $(quoted "$folder" "${launch[@]}" "$path" "${flags[@]}")"
  if [ -f "$folder/result.json" ] && [ -f "$path" ] && [ "$script" != space_pretrain ]; then
    to_check+=("$path" "$folder" "${flags[@]}" $'\n')
  fi
  case $preset:$script:$task in # steps a second on one core of an AMD EPYC, roughly
    quick:focus_continuous:*) speed=55 ;;
    quick:focus*) speed=120 ;;
    paper:focus*) speed=1 ;;
    crafter:* | quick:*:Crafter* | paper:smorl*:Crafter*) speed=700 ;;
    quick:smorl* | quick:cnn*) speed=2200 ;;
    quick:* | paper:smorl*) speed=1200 ;;
    *) speed=105 ;;
  esac
  case $preset in quick) cost=${steps:-768000} ;; crafter) cost=${steps:-1000000} ;; *) cost=${steps:-5000000} ;; esac
  case $preset:$script in quick:focus_continuous) cost=${steps:-150000} ;; paper:focus*) cost=${steps:-1050000} ;; esac
  cost=$((10 + cost / speed))
  [ ! -f "$folder/result.json" ] || cost=0
}

# Table 2: the run just described, evaluated whole and without each creature's module.
ask_about_modules() {
  local run=$folder module
  for module in '' zombie cow; do
    folder="$out/$suite/${run##*/}__disable-${module:-none}"
    chain="$chain && step $(quoted "$folder" "$python" "$here/ocarl_ppo.py" --eval-only --run-dir "$run" \
      ${module:+--disable-module "$module"} --eval-env-ids Hunter-Z4C0-v0 Hunter-Z0C4-v0)"
    [ -f "$folder/result.json" ] || cost=$((cost + 15))
  done
}

add() { # the job in `chain`, unless it is finished or listed already
  case $listed in *$'\n'"$folder"$'\n'*) return ;; esac
  listed="$listed$folder"$'\n'
  if [ "$cost" = 0 ]; then
    finished=$((finished + 1))
  else
    jobs+=("$chain") names+=("$(basename "${folder%__disable-cow}")")
    seconds=$((seconds + cost)) longest=$((cost > longest ? cost : longest))
  fi
}

wanted() { [[ " ${method_list[*]} " = *" $1 "* ]]; }

for seed in $all_seeds; do # seed by seed, so that an early stop leaves a whole comparison
  for m in "${!method_list[@]}"; do
    method=${method_list[m]} own_suffix=''
    read -r -a own_flags <<<"${flag_list[m]}"
    [ ${#own_flags[@]} = 0 ] || own_suffix="__$(checksum "${own_flags[@]}")"
    for named in $named_tasks; do
      task_name=${named%%=*} task=${named#*=}
      # Unless --tasks says otherwise, an ablation runs on the tasks on which the paper ran it.
      if [[ $suite = robot && $method != /* ]]; then
        training focus_continuous "$method" --method "$method" && add
        continue
      fi
      case $method:${tasks:+chosen}:$task in
        /*) training "$method" '' && add ;;
        no-*::Hunter-Z4C4-v0) ;;
        no-*) training ocarl_ppo "$method" "--$method" && add ;;
        drop:chosen:* | drop::Hunter-Z1C1-v0)
          for p in 0.25 0.5 0.75 1; do training ocarl_ppo "drop-$p" --drop-prob "$p" && add; done
          ;;
        modules:chosen:* | modules::Hunter-Z4C4-v0 | ocarl:*)
          training ocarl_ppo ''
          if wanted modules && [[ -n $tasks || $task = Hunter-Z4C4-v0 ]]; then ask_about_modules; fi
          add
          ;;
        rrl:* | smorl:* | cnn:*) training "${method}_ppo" '' && add ;;
        focus:*) training focus_dreamer '' && add ;;
        detector:*) training focus_dreamer detector --detector shipped && add ;;
        random:* | dreamer:*)
          if [ "$suite" = focus ]; then
            training focus_dreamer "$method" --method "$method" && add
          elif [ -z "$have_random" ] || [ "$preset" = crafter ]; then # beside the other presets, one seed is plenty
            training crafter_random '' && have_random=1
            chain="step $(quoted "$folder" "$python" "$here/tools/crafter_random.py" --seed "$seed" \
              --total-timesteps "$steps" --run-dir "$folder")" && add
          fi
          ;;
        space:*:Hunter-Z4C4-v0)
          training space_pretrain ''
          chain="step $(quoted "$folder" "$python" "$here/space_pretrain.py" --seed "$seed" --num-frames 2000 \
            --train-steps 400 --run-dir "$folder")" && add
          ;;
      esac
    done
  done
done

# A finished run counts only if its settings are the job's, and its script is the judge of that.
[ ${#to_check[@]} = 0 ] || printf '%s\0' "${to_check[@]}" | "$python" -c 'import importlib, json, os, pathlib, sys
sys.path.insert(0, sys.argv[1])
sys.stdout = sys.stderr
for job in os.fsdecode(sys.stdin.buffer.read()).split("\0\n\0")[:-1]:
    path, folder, *flags = job.split("\0")
    try:
        json.loads(pathlib.Path(folder, "result.json").read_bytes())["args"]
    except (LookupError, TypeError, ValueError):
        continue  # the report names a damaged result
    sys.path.append(os.path.dirname(path))
    script = importlib.import_module(pathlib.Path(path).stem)
    try:
        script.earlier_run(script.parse_args(flags))
    except SystemExit as refusal:
        sys.exit("benchmark.sh: " + str(refusal).replace("--run-dir", "--out"))' "$here" || exit 2

sources=("$out/$suite")
[ "$suite" != ablations ] || sources+=("$out/quick")
report=$(quoted "$python" "$here/ocarl_report.py" "${sources[@]}" --out "$out/$suite/report")

if [ -z "$slots" ] && [ -z "$slurm" ]; then
  slots=$(env -u OMP_NUM_THREADS nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  ((${#gpus[@]} == 0 || slots <= 4 * ${#gpus[@]})) || slots=$((4 * ${#gpus[@]}))
fi
wall=$((seconds / ${slots:-9999} > longest ? seconds / ${slots:-9999} : longest))
wall_minutes=$(((wall + 59) / 60))
{
  echo "Suite $suite, $preset preset${steps:+, $steps steps}, into $out/$suite"
  echo "  methods: $methods"
  echo "  tasks:  $all_tasks"
  echo "  seeds:  $all_seeds"
  echo "${#jobs[@]} to run and $finished finished; ${slots:-all} at a time${slurm:+ on Slurm}${gpus[0]:+ on GPU ${gpus[*]}}."
  echo "Estimate: $((wall_minutes / 60)) h $((wall_minutes % 60)) min, at the speed of one CPU core for each run."
} >&2

if [ -n "$dry_run" ]; then
  for job in "${jobs[@]}"; do eval "$job"; done
  echo "$report"
  exit
fi
[ -z "$slurm" ] || command -v sbatch >/dev/null || die "--slurm needs sbatch, which is not on the PATH"
mkdir -p "${sources[@]}" || die "cannot write to --out $out"
[ ${#jobs[@]} -gt 0 ] || conclude "$report"

# ---------------------------------------------------------------------------------------------------------------- Slurm

if [ -n "$slurm" ]; then
  mkdir -p "$out/$suite/slurm"
  list=$(mktemp "$out/$suite/slurm/jobs.XXXXXX") # one for each submission, since queued jobs read it later
  printf '%s\n' "$report" "${jobs[@]}" >"$list"
  logs="${out//%/%%}/$suite/slurm"
  submit() { # MODE OPTIONS...: prints the job's number
    local mode=$1
    shift
    printf '#!/usr/bin/env bash\nexec %s\n' "$(quoted bash "$here/benchmark.sh" "$mode" "$list")" |
      sbatch --parsable --ntasks=1 --requeue --open-mode=append "$@" | cut -d ';' -f 1
  }
  # What a job needs on a CPU, with half as much time again. Any --sbatch option comes later, and so overrides it.
  in_turn=$(((${#jobs[@]} + largest_array - 1) / largest_array)) memory=4G cpus=1
  [[ "$methods ${extra[*]}" != *--env-workers* ]] || memory=16G cpus=8
  case $suite:$preset in focus:paper | robot:paper) memory=16G ;; esac
  needs=(--time="$((15 + in_turn * longest * 3 / 2 / 60))")
  [[ " ${sbatch_options[*]}" = *" --mem"* ]] || needs+=(--mem="$memory")
  [[ " ${sbatch_options[*]}" = *" --cpus-per-gpu"* ]] || needs+=(--cpus-per-task="$cpus")
  size=$((${#jobs[@]} < largest_array ? ${#jobs[@]} : largest_array))
  array=$(submit --slurm-job --job-name="ocarl-$suite" --array="1-$size${slots:+%$slots}" \
    --output="$logs/%A_%a.out" "${needs[@]}" "${sbatch_options[@]}") || die "sbatch refused the job array"

  # The report must be let in as the array was. It needs no GPU, so it avoids a GPU's partition where it can.
  account=() place=() gpu=()
  for ((i = 0; i < ${#sbatch_options[@]}; i++)); do
    option=("${sbatch_options[i]}")
    [[ ${sbatch_options[i + 1]:--} = -* ]] || option+=("${sbatch_options[i + 1]}")
    case ${option[0]} in
      --account* | -A*) account+=("${option[@]}") ;;
      --partition* | --qos* | -p* | -q*) place+=("${option[@]}") ;;
      --gres* | --gpus* | -G*) gpu+=("${option[@]}") ;;
    esac
  done
  submit_report() {
    submit --slurm-report --job-name="ocarl-$suite-report" --dependency="afterany:$array" --time=30 \
      --output="$logs/report-%j.out" "${account[@]}" "$@"
  }
  if [ ${#gpu[@]} = 0 ] || ! last=$(submit_report 2>/dev/null); then
    last=$(submit_report "${place[@]}" "${gpu[@]}") || die "sbatch took the array, job $array, but refused the report"
  fi
  echo "Submitted the runs as job $array and the report as job $last, whose log will name any run that failed:"
  echo "$out/$suite/slurm/report-$last.out"
  exit
fi

# -------------------------------------------------------------------------------------------------------- On this machine

pids=() running=()
signal_all() {
  local pid
  for pid in "${pids[@]}"; do [ -z "$pid" ] || kill "-$1" -- "-$pid" 2>/dev/null || true; done
}
stop() {
  trap 'signal_all KILL' INT TERM
  signal_all TERM
  echo "Stopping: the runs are saving (Ctrl-C again kills them). The same command resumes." >&2 || true
  until wait; do :; done
  exit "$1"
}
trap 'stop 129' HUP
trap 'stop 130' INT
trap 'stop 143' TERM
trap 'signal_all TERM' EXIT

next=0 ended=0
while ((ended < ${#jobs[@]})); do
  for ((slot = 0; slot < slots && slot < ${#jobs[@]}; slot++)); do
    if [ -n "${pids[slot]}" ] && ! kill -0 "${pids[slot]}" 2>/dev/null; then
      if wait "${pids[slot]}"; then outcome="done  "; else outcome=failed; fi
      pids[slot]='' ended=$((ended + 1))
      echo "[$ended/${#jobs[@]}] $outcome ${running[slot]}"
    fi
    if [ -z "${pids[slot]}" ] && ((next < ${#jobs[@]})); then
      set -m # a process group for each job, so that one signal reaches all of it
      (
        ((${#gpus[@]} == 0)) || export CUDA_VISIBLE_DEVICES=${gpus[slot % ${#gpus[@]}]}
        run_job "${jobs[next]}"
      ) </dev/null &
      pids[slot]=$! running[slot]=${names[next]} next=$((next + 1))
      set +m
    fi
  done
  sleep 0.2 || true
done
conclude "$report" "${jobs[@]}"
