"""Lists today's code in ocarl_weights/versions.json, under the name of the releases that train as it does.

python tools/versions.py v1

A run goes on under any code of its version, and the report averages them. After a change that alters what a script
or game computes, give a new name: code that is listed already keeps its own.
"""

import json
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
import hunter_env  # noqa: E402

FILE = hunter_env.WEIGHTS / "versions.json"


def todays_codes() -> dict[str, str]:
    scripts = [*ROOT.glob("*_ppo.py"), *ROOT.glob("focus_*.py"), ROOT / "space_pretrain.py"]
    codes = {path.stem: hunter_env.code_id(path) for path in [*sorted(scripts), ROOT / "tools/random_play.py"]}
    codes |= {"Hunter": hunter_env.game_code("Hunter-Z1C1-v0"), "Crafter": hunter_env.game_code("Crafter-v0")}
    return codes | {name: hunter_env.load_games(name).our_code() for name in ("gymnasium_game", "robot")}


def main(name: str) -> None:
    versions = json.loads(FILE.read_bytes())
    for file, code in todays_codes().items():
        if hunter_env.version(code) == code:
            versions.setdefault(name, {}).setdefault(file, []).append(code)
    FILE.write_text(json.dumps(versions, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
