"""Hunter by hand."""

import hunter_env
from tools import play


class Screen:
    """Presses the keys of the scripted policy for one episode, and then q."""

    def __init__(self, env):
        self.env, self.lines = env, []

    def getmaxyx(self):
        return 24, 80

    def erase(self):
        self.lines = []

    def addnstr(self, row, column, line, width):
        self.lines.append(line)

    def getch(self):
        (action,) = hunter_env.scripted_policy(hunter_env.draw(self.env.grid[None]))
        return ord("q") if "Cleared" in self.lines[9] else list(play.ACTION_OF)[action]


def test_the_keys_of_scripted_play_clear_the_board_that_is_shown():
    env = hunter_env.HunterEnv("Hunter-Z2C2-v0")
    screen = Screen(env)
    assert play.play(screen, env, seed=0) == [9]
    assert set("".join(screen.lines[:8])) == set(" .@#") and "return of 9" in screen.lines[9]
