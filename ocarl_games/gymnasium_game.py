"""Any Gymnasium game with discrete actions, seen through 64x64 frames."""

import contextlib
import functools
import os
import random
import re
import weakref
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import hunter_env
from hunter_env import FRAME_SHAPE, GameError, Info
from ocarl_games import in_turns, own_code
from ocarl_games.in_turns import InTurns, OneEpisode
from ocarl_games.own_code import games_own_errors, old_api, one_line

os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or a game that uses pygame would swallow SIGTERM

TRIED_STEPS = 200  # of random play, within which a game must show a picture
LARGEST_CODE = 31  # an array with no larger value holds codes, as MiniGrid's does, and not colours
SMALLEST_PICTURE = 16  # pixels across a grey or float array that counts as a picture
RENDERING = None  # in place of the keys that lead to a picture in an observation

Keys = tuple[Any, ...]

# ------------------------------------------------------------------------------------------------- Making and closing

IN_USE: weakref.WeakSet[gym.Env] = weakref.WeakSet()
RETIRED: list[gym.Env] = []  # closed only once none is in use, since closing one may shut a library that all share


def make(env_id: str, **options: Any) -> gym.Env:
    advice = "Ids look like Hunter-ZmCn-v0 (Hunter-Z1C1-v0), Crafter-v0 or module:Id (minigrid:MiniGrid-Empty-8x8-v0)"
    if not re.fullmatch(r"(\w[^:]*:)?[^:]+", env_id):
        raise GameError(f"cannot make {env_id!r}. {advice}")
    try:
        with games_own_errors(env_id):
            env = gym.make(env_id, disable_env_checker=True, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        cause = one_line(error.__cause__ or error)
        raise GameError(f"{env_id} needs a package that is not installed or on PYTHONPATH: {cause}") from error
    except gym.error.Error as error:
        raise GameError(f"cannot make {env_id!r}: {one_line(error)} {advice}") from error
    IN_USE.add(env)
    return env


def retire(env: gym.Env) -> None:
    """An env is never used again: it may remember things across a reset, such as the lives left."""
    if env not in IN_USE:
        return
    IN_USE.remove(env)
    if any(type(layer).close not in (gym.Env.close, gym.Wrapper.close) for layer in own_code.layers(env)):
        RETIRED.append(env)
    while RETIRED and not IN_USE:
        RETIRED.pop().close()


class Score(gym.Wrapper):
    """Sits under all of a game's wrappers, and notes the rewards as the game itself pays them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.paid: list[Any] = []

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.paid.append(outcome[1])
        return outcome


class Guest(gym.Wrapper):
    """A game with its own observations, kept apart from the other envs of this process.

    Where the game's wrappers change a reward, `info["score"]` is the game's own. Its other infos are dropped:
    nothing reads them, and batching fails on those whose types vary.
    """

    def __init__(self, env_id: str, seed: int = 0, rendered: bool = False) -> None:
        self.env_id, self.dice = env_id, own_code.Dice(seed)
        with self.dice:
            super().__init__(make(env_id, **({"render_mode": "rgb_array"} if rendered else {})))
        actions = self.env.action_space
        if not isinstance(actions, gym.spaces.Discrete):
            self.close()
            kind = "continuous" if isinstance(actions, gym.spaces.Box) else type(actions).__name__
            raise GameError(f"{env_id} has {kind} actions, but these agents need one Discrete action space")
        self.first_action, self.num_actions = int(actions.start), int(actions.n)
        self.action_space = gym.spaces.Discrete(self.num_actions)
        self.score = Score(self.env.unwrapped)
        for lowest in own_code.layers(self.env)[-2:-1]:
            lowest.env = self.score

    @contextlib.contextmanager
    def its_turn(self) -> Iterator[None]:
        if viewer := getattr(getattr(self.env.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()  # MuJoCo draws in whichever OpenGL context was used last
        with self.dice, games_own_errors(self.env_id):
            yield

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self.dice = own_code.Dice(seed)
        with self.its_turn():
            outcome = self.env.reset(seed=None if seed is None else seed % 2**31, options=options)  # fits a C int
        if not (isinstance(outcome, tuple | list) and len(outcome) == 2):
            raise old_api(self.env_id)
        return outcome[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, Info]:
        paid = self.score.paid = []
        with self.its_turn():
            seen, reward, terminated, truncated, _ = self.env.step(self.first_action + int(action))
        reward = self.number(reward)
        is_scalar = paid and all(np.size(x) == 1 for x in paid)  # else a wrapper is what makes it a score
        score = sum(map(self.number, paid)) if is_scalar else reward
        info = {} if score == reward else {"score": score}
        return seen, reward, bool(terminated), bool(truncated and not terminated), info

    def render(self) -> Any:
        try:
            with self.its_turn():
                return self.env.render()
        except (gym.error.DependencyNotInstalled, ImportError, NotImplementedError) as error:
            raise GameError(f"{self.env_id} draws nothing: {one_line(error)}") from error

    def close(self) -> None:
        retire(self.env)

    def number(self, reward: Any) -> float:
        value = np.asarray(reward)
        if value.size != 1 or value.dtype.kind not in "biuf" or not np.isfinite(value).all():
            raise GameError(f"{self.env_id} paid the reward {one_line(repr(reward))}, which is not one finite number")
        return float(value.item())


# ------------------------------------------------------------------------------------------------- What the agent sees


def to_picture(array: Any) -> np.ndarray | None:
    """(H, W, 3) uint8 of a picture in any usual layout, or of the newest in a stack. None if it is no picture."""
    array = np.asarray(array)
    is_float = array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1
    if not (array.dtype == np.uint8 or is_float):
        return None
    is_plain = array.dtype == np.uint8 and array.ndim > 2 and array.shape[-1] == 3
    if array.ndim == 4:
        array = array[-1]
    if array.ndim == 3 and array.shape[2] == 4 and (array[..., 3] == array.max()).all():  # opaque RGBA
        array = array[..., :3]
    if array.ndim == 3 and len(array) in (1, 3) and not is_plain:  # channels first
        array = array.transpose(1, 2, 0)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)):
        return None
    if not is_plain and min(array.shape[:2]) < SMALLEST_PICTURE:
        return None
    array = np.rint(255 * array).astype(np.uint8) if is_float else array
    return np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3))


def pictures_in(observation: Any, keys: Keys = ()) -> Iterator[tuple[Keys, np.ndarray]]:
    """Each picture in an observation, however deep in Dicts and Tuples, with the keys that lead to it."""
    if isinstance(observation, dict | tuple):
        for key, part in observation.items() if isinstance(observation, dict) else enumerate(observation):
            yield from pictures_in(part, (*keys, key))
    elif (picture := to_picture(observation)) is not None:
        yield keys, picture


def rendering_of(game: Guest) -> np.ndarray:
    drawn = np.asarray(game.render())
    if drawn.dtype.kind == "f" and 0 <= drawn.min() <= drawn.max() <= 1:
        drawn = np.rint(255 * drawn).astype(np.uint8)
    if (picture := to_picture(drawn[..., :3] if drawn.ndim == 3 else None)) is None:
        raise GameError(
            f"{game.env_id} draws nothing usable: {drawn.dtype} {drawn.shape}, "
            "not (H, W, 3) of uint8 or of floats from 0 to 1"
        )
    return picture


def random_play(game: Guest) -> Iterator[Any]:
    """The observations of a short trial, in which a game's faults show before a run begins."""
    dice = random.Random(0)
    yield game.reset(seed=0)[0]
    for _ in range(TRIED_STEPS):
        seen, _, terminated, truncated, _ = game.step(dice.randrange(game.num_actions))
        yield seen
        if terminated or truncated:
            yield game.reset()[0]


@functools.cache
def find_picture(env_id: str) -> Keys | None:
    """Where the observation has its one picture. Only a game that observes none is rendered, which may show more."""
    with contextlib.closing(Guest(env_id)) as game:
        can_render = "rgb_array" in game.metadata.get("render_modes", ())
        dark: list[Keys] = []
        for observation in random_play(game):
            pictures = dict(pictures_in(observation))
            bright = [keys for keys, picture in pictures.items() if picture.max() > LARGEST_CODE]
            if len(bright) > 1:
                raise GameError(f"{env_id} observes several pictures, {bright}: wrap it so that it observes one")
            if bright:
                return bright[0]
            dark = list(pictures)
            if not dark:
                break
    if () in dark:
        return ()  # the observation as a whole is shaped like a picture: `try_out` says what is wrong with it
    if not can_render:
        raise GameError(
            f"{env_id} draws nothing that an agent can see: it needs to observe a picture, or to render one"
        )
    hunter_env.warn(f"{env_id} observes no picture, so the agent sees its rendering.")
    return RENDERING


class PixelGame(Guest):
    """A game that observes 64x64 frames."""

    def __init__(self, env_id: str, seed: int = 0) -> None:
        self.keys = find_picture(env_id)
        super().__init__(env_id, seed, rendered=self.keys is RENDERING)
        self.observation_space = gym.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        return self.frame(super().reset(seed=seed, options=options)[0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        seen, reward, terminated, truncated, info = super().step(action)
        return self.frame(seen), reward, terminated, truncated, info

    def frame(self, observation: Any) -> np.ndarray:
        picture = rendering_of(self) if self.keys is RENDERING else dict(pictures_in(observation)).get(self.keys)
        if picture is None:
            raise GameError(f"{self.env_id} has stopped observing a picture: keep it uint8, or floats from 0 to 1")
        return hunter_env.to_frame(picture)


def our_code() -> str:
    return hunter_env.code_id(hunter_env.__file__, in_turns.__file__, own_code.__file__, __file__)


@functools.cache
def try_out(env_id: str) -> tuple[int, str]:
    """A game's number of actions and the version of its code. Refuses one whose frames show nothing."""
    with contextlib.closing(PixelGame(env_id)) as game:
        colours: set[bytes] = set()
        brightest = 0
        for step, frame in enumerate(random_play(game)):
            colours |= {colour.tobytes() for colour in np.unique(frame.reshape(-1, 3), axis=0)[:2]}
            brightest = max(brightest, frame.max())
            if step and len(colours) > 1 and brightest > LARGEST_CODE:
                return game.num_actions, own_code.version(env_id, game.env, our_code())
    if len(colours) == 1:
        raise GameError(
            f"{env_id} shows one flat colour for {TRIED_STEPS} steps. Is its drawing switched off, "
            "as by SDL_VIDEODRIVER=dummy (try offscreen) or a MUJOCO_GL that does not work here?"
        )
    raise GameError(
        f"{env_id} shows nearly black frames (values up to {brightest} of 255). If they are codes rather than "
        "colours, wrap the game so that it shows a picture, as MiniGrid's RGBImgObsWrapper does"
    )


GAME = hunter_env.Game(
    make_env=PixelGame,
    make_envs=lambda env_id, count, seed: InTurns(lambda x: PixelGame(env_id, x), count, seed),
    make_evaluation_envs=lambda env_id, count, seed: InTurns(lambda x: OneEpisode(PixelGame(env_id, x)), count, seed),
    code=lambda env_id: try_out(env_id)[1],
    count_actions=lambda env_id: try_out(env_id)[0],
)
