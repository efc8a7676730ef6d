#!/usr/bin/env bash
# The paper's experiments, and ours. `bash benchmark.sh --help` lists the options; tools/benchmark.py does the running.
set -eo pipefail

# suite NAME PRESET SEEDS TASKS [OPTION...]  begins a suite. Of several with one name, --preset picks; else the first.
# method NAME TASKS SCRIPT [FLAG...]         adds runs to it. Its TASKS give way to --tasks, and `all` is the suite's.
# question NAME TASKS METHOD [FLAG...]       adds an evaluation of each of that method's finished runs.
# sequel NAME TASKS METHOD [FLAG...]         adds a fine-tuning of each of that method's pretrained.pt.
# seeds SEEDS METHOD...                      gives these methods other seeds than the suite's. --seeds overrides both.
# A NAME may end in /VARIANT, which tells its folders from those of the same script's other methods.
list=''
suite() { list+="suite $*"$'\n'; }
method() { list+="method $*"$'\n'; }
question() { list+="question $*"$'\n'; }
sequel() { list+="sequel $*"$'\n'; }
seeds() { list+="seeds $*"$'\n'; }

simple_tasks=Z1C0-Z0C1,Z1C1,Z4C0-Z0C4
mixed_tasks=Z1C0-Z0C1,Z4C0-Z0C4
twelve=1-10,13,14 # 11 and 12 tuned the quick preset

comparison() { # Fig. 3 and 5, and Table 1
  method ocarl all ocarl_ppo.py
  method rrl all rrl_ppo.py
  method smorl all smorl_ppo.py
  method cnn all cnn_ppo.py
}

without_a_part() { # Fig. 7
  method no-ocap/no-ocap "$1" ocarl_ppo.py --no-ocap
  method no-ocmr/no-ocmr "$1" ocarl_ppo.py --no-ocmr
}

ablations() { # the tasks of Fig. 7, and those of Table 2's agents
  without_a_part "$1"
  for p in 0.25 0.5 0.75 1; do # Fig. 6
    method drop/drop-$p Z1C1 ocarl_ppo.py --drop-prob $p
  done
  question modules/disable-none "$2" ocarl --eval-env-ids Hunter-Z4C0-v0 Hunter-Z0C4-v0 # Table 2
  for kind in zombie cow hunter; do
    question modules/disable-$kind "$2" ocarl --eval-env-ids Hunter-Z4C0-v0 Hunter-Z0C4-v0 --disable-module $kind
  done
}

random_play() { method random all tools/random_play.py; }

# ---------------------------------------------------------------------------------------------------------------- Hunter

suite quick quick 1-6 $simple_tasks,Z4C4 --methods ocarl,rrl,smorl,cnn
comparison
ablations $mixed_tasks all
random_play
seeds $twelve ocarl rrl

suite ablations quick 1-6 $simple_tasks,Z4C4 --methods ocarl,no-ocap,no-ocmr,drop,modules --shares quick
comparison
ablations $mixed_tasks all
seeds $twelve ocarl rrl modules
seeds 1-3 drop

suite impala impala 1-4 $simple_tasks,Z4C4
comparison
ablations $mixed_tasks all

suite paper paper 1-12 $simple_tasks,Z4C4
comparison
ablations $simple_tasks Z4C4

# --------------------------------------------------------------------------------------------------------------- Crafter

crafter() {
  suite crafter "$@"
  comparison
  without_a_part all
  random_play
}
crafter crafter 1-3 Crafter-v0 --steps 1e6
crafter paper 1-12 Crafter-v0 --steps 25e6 --methods ocarl,rrl,smorl,random
crafter quick 1-2 Crafter-v0 --steps 307200 --methods ocarl,rrl,smorl,random

# ----------------------------------------------------------------------------------------------------------------- FOCUS

world_models() {
  method focus all focus_dreamer.py "$@"
  method detector/detector all focus_dreamer.py --detector shipped "$@"
  method random/random all focus_dreamer.py --method random
  method dreamer/dreamer all focus_dreamer.py --method dreamer
}
suite focus quick 1-3 Z4C4 --steps 128000
world_models --explore cow
method ocarl all ocarl_ppo.py --eval-every 6400

suite focus paper 1-3 Z4C4 --steps 1050000
world_models
method ocarl all ocarl_ppo.py

suite robot quick 1-3 FetchPush-v4 --methods focus,apt,random,scratch
for explorer in focus apt random scratch; do
  method $explorer/$explorer all focus_continuous.py --method $explorer
done
for goal in left ahead right behind; do
  for explorer in focus apt random; do
    sequel goals/$goal all $explorer --goal $goal
  done
  method goals/scratch-$goal all focus_continuous.py --method scratch --goal $goal --total-timesteps 30000
done

# ---------------------------------------------------------------------------------------------- Everything, for a moment

suite smoke quick 1 Z1C1,Z4C4 --steps 4096 -- --eval-episodes 10 --eval-every 2048
comparison
ablations Z1C1 Z4C4
method space Z4C4 space_pretrain.py --num-frames 2000 --train-steps 400
method focus all focus_dreamer.py

python=${PYTHON:-$(command -v python || echo python3)}
exec "$python" "$(dirname "$0")/tools/benchmark.py" "$list" "$@"
