"""Play Hunter with the keyboard, in a terminal: `python tools/play.py Hunter-Z4C4-v0`."""

import curses
import sys
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))
import hunter_env

ARROWS = (curses.KEY_UP, curses.KEY_DOWN, curses.KEY_LEFT, curses.KEY_RIGHT)
ACTION_OF = {key: action for action, key in enumerate([ord(" "), *ARROWS, *map(ord, "wsad")])}
SIGNS = ".Z@C#"  # in the order of hunter_env.HUNTER_KINDS
HELP = ["You are @. Shoot the zombies (Z) and eat the cows (C).", "Arrows move, w a s d shoot, space waits, q quits."]


def show(screen: curses.window, env: hunter_env.HunterEnv, status: str) -> int:
    """Draw the board, and wait for a key."""
    board = [" ".join(SIGNS[kind] for kind in row) for row in env.grid]
    height, width = screen.getmaxyx()
    screen.erase()
    for row, line in enumerate([*board, "", status, *HELP][:height]):
        screen.addnstr(row, 0, line, width - 1)
    return screen.getch()


def play(screen: curses.window, env: hunter_env.HunterEnv, seed: int | None) -> list[float]:
    """Returns the returns of the episodes that ended."""
    returns: list[float] = []
    env.reset(seed=seed)
    total, steps = 0.0, 0
    while (key := show(screen, env, f"Return {total:g} after {steps} of {hunter_env.MAX_STEPS} steps.")) != ord("q"):
        if key not in ACTION_OF:
            continue
        _, reward, terminated, truncated, info = env.step(ACTION_OF[key])
        total, steps = total + reward, steps + 1
        if terminated or truncated:
            returns.append(total)
            ending = "Cleared" if info["cleared"] else "Bitten" if terminated else "Out of time"
            if show(screen, env, f"{ending}, with a return of {total:g}. Any key deals again.") == ord("q"):
                break
            env.reset()
            total, steps = 0.0, 0
    return returns


def main(env_id: tyro.conf.Positional[str] = "Hunter-Z4C4-v0", seed: int | None = None) -> None:
    try:
        env = hunter_env.HunterEnv(env_id)
    except hunter_env.GameError as error:
        raise SystemExit(str(error)) from None
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise SystemExit("play.py needs a terminal")
    if returns := curses.wrapper(play, env, seed):
        others = ", ".join(f"{name} {x:.2f}" for name, x in hunter_env.reference_returns(env_id, 500).items())
        print(f"Your mean return in {len(returns)} episode(s) is {sum(returns) / len(returns):.2f} ({others}).")


if __name__ == "__main__":
    tyro.cli(main)
