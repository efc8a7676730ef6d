"""Gymnasium's MuJoCo tasks as focus_continuous.py meets them: frames, masks, proprioception and contacts."""

import contextlib
import importlib.util
import io
import os
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import hunter_env
from hunter_env import GameError
from ocarl_games import own_code
from ocarl_games.own_code import one_line

os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or a task that uses pygame would swallow SIGTERM

FETCH_PUSH = "gymnasium_robotics:FetchPush-v4"
FRAME = hunter_env.FRAME_SHAPE[0]
MOST_OBJECTS = 32
MOVED = 0.02  # metres from its start, beyond which an object counts as moved
SIDES = {"left": (0, 1), "ahead": (1, 0), "right": (0, -1), "behind": (-1, 0)}  # as the robot sees them
Episode = dict[str, np.ndarray]  # each of `Robot.look`'s fields, with `action`, `reward`, `success` and `first`


def our_code() -> str:
    return hunter_env.code_id(hunter_env.__file__, own_code.__file__, __file__)


def import_mujoco() -> Any:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display
    os.environ.setdefault("LP_NUM_THREADS", "0")  # without a GPU, frames this small are drawn fastest in one thread
    if importlib.util.find_spec("mujoco") is None:
        raise GameError('focus_continuous.py needs MuJoCo: pip install ".[robot]"')
    with opengl_errors():
        import mujoco
    return mujoco


@contextlib.contextmanager
def opengl_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a missing driver shows up as almost any error
        raise GameError(
            f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({one_line(error)}): "
            "install Mesa's EGL (on Debian, libegl1 and libgl1-mesa-dri), or OSMesa and set MUJOCO_GL=osmesa"
        ) from None


def make_task(env_id: str) -> gym.Env:
    mujoco = import_mujoco()
    if env_id.startswith("gymnasium_robotics:"):
        if importlib.util.find_spec("gymnasium_robotics") is None:
            raise GameError(f'{env_id} needs Gymnasium-Robotics: pip install ".[robot]"')
        with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice about tasks that we do not use
            importlib.import_module("gymnasium_robotics")
        for name in ("mjJNT_HINGE", "mjJNT_SLIDE"):  # it compares these to NumPy integers, which no enum equals
            setattr(mujoco.mjtJoint, name, int(getattr(mujoco.mjtJoint, name)))
    sys.path.append(os.getcwd())  # for the module of module:Id
    try:
        env = gym.make(env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise GameError(f"cannot make {env_id}: {one_line(error)}") from None
    finally:
        sys.path.remove(os.getcwd())
    if not isinstance(getattr(env.unwrapped, "model", None), mujoco.MjModel):
        raise GameError(f"{env_id} is not a MuJoCo task: for games, use focus_dreamer.py")
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
        raise GameError(f"{env_id} must take a vector of actions with bounds, not {space}")
    return env


def make_robot(args: Any) -> "Robot":
    """`args` has the flags env_id, objects, rim, goal, camera, camera_distance, seed and eval_max_steps."""
    if args.env_id != FETCH_PUSH and (args.rim or args.goal != "left"):
        raise GameError(f"--rim and --goal change FetchPush-v4 alone, not {args.env_id}")
    with own_code.Dice(args.seed):
        env = make_task(args.env_id)
    return FetchPush(args, env) if args.env_id == FETCH_PUSH else Robot(args, env)


class Robot:
    """A Gymnasium task in MuJoCo, as the agent meets it. Whatever can move and is no object counts as the robot."""

    MEASURES = ("return", "success_rate", "contact_rate", "positional_displacement", "angular_displacement")

    def __init__(self, args: Any, env: gym.Env) -> None:
        self.args, self.mujoco, self.env = args, import_mujoco(), env
        self.task = typing.cast(Any, env.unwrapped)
        self.space = typing.cast(Any, env.action_space)
        self.names = [name.strip() for name in args.objects.split(",")]
        self.model: Any = None
        self.renderer: Any = None
        try:
            self.reset(seed=0)
            self.aim_camera()
            self.check()
        except GameError:
            self.close()
            raise
        self.shapes = self.space.shape[0], len(self.proprioception()), 1 + len(self.bodies)  # action, q and slots

    @property
    def code(self) -> str:
        return own_code.version(self.args.env_id, self.env, our_code())

    def check(self) -> None:
        masks = self.look()["masks"]
        if unseen := [name for slot, name in enumerate(self.names, 1) if slot not in masks]:
            raise GameError(f"the camera does not see {unseen[0]}: try another --camera or --camera-distance")
        if not len(self.proprioception()):
            raise GameError(f"--objects {self.args.objects} leaves no joint to the robot")
        first = self.unseen_goals()
        for seed in range(1, 9):
            self.reset(seed)
            if not np.array_equal(self.unseen_goals(), first):
                raise GameError(
                    f"{self.args.env_id} moves its goal or a marker between episodes, and the agent perceives neither: "
                    "keep it in one place, or make it a body"
                )

    def unseen_goals(self) -> np.ndarray:
        """The places of the world's markers, which are not drawn, and of a goal on which no drawn shape stands."""
        places = [self.model.site_pos[self.model.body_weldid[self.model.site_bodyid] == 0].ravel()]
        if isinstance(self.observation, dict) and "desired_goal" in self.observation:
            goal = np.ravel(self.observation["desired_goal"])
            if not (np.abs(self.data.geom_xpos[:, : len(goal)] - goal[:3]) < 1e-3).all(1).any():
                places.append(goal)
        return np.concatenate(places)

    def take_scene(self) -> None:
        """Find the objects in the task's model, which a reset may have built anew."""
        args, self.model = self.args, self.task.model
        self.bodies = [self.find("--objects", name, self.model.body, self.model.nbody) for name in self.names]
        if len(set(self.bodies)) < len(self.bodies) or len(self.bodies) > MOST_OBJECTS:
            raise GameError(f"--objects {args.objects} must name each body once, and at most {MOST_OBJECTS}")
        self.slot_of_body = np.zeros(self.model.nbody, np.uint8)
        for body in range(self.model.nbody):  # parents come first, and a part of an object belongs to it
            inherited = self.slot_of_body[self.model.body_parentid[body]]
            self.slot_of_body[body] = 1 + self.bodies.index(body) if body in self.bodies else inherited
        self.slot_of_geom = self.slot_of_body[self.model.geom_bodyid]
        self.is_robot = (self.model.body_weldid[self.model.geom_bodyid] != 0) & (self.slot_of_geom == 0)

        self.shown = self.mujoco.MjvOption()
        self.shown.sitegroup[:] = 0  # markers, such as a goal's
        self.model.vis.quality.offsamples = 0  # smoothed edges would belong to no mask
        self.close_renderer()
        with opengl_errors():
            self.renderer = self.mujoco.Renderer(self.model, FRAME, FRAME)
        for effect in ("SHADOW", "REFLECTION", "SKYBOX"):  # these would take longer than all the rest
            self.renderer.scene.flags[getattr(self.mujoco.mjtRndFlag, f"mjRND_{effect}")] = False

    def find(self, option: str, name: str, element: Callable[[int], Any], count: int) -> int:
        names = [element(index).name for index in range(count)]
        if not name or name not in names:
            raise GameError(f"{option} {name} is not in the task, which has: {', '.join(filter(None, names))}")
        return names.index(name)

    def aim_camera(self) -> None:
        if self.args.camera:
            self.find("--camera", self.args.camera, self.model.camera, self.model.ncam)
            self.camera = self.args.camera
        else:
            camera = self.camera = self.mujoco.MjvCamera()
            camera.lookat[:] = self.data.xpos[self.bodies].mean(0)
            camera.distance, camera.azimuth, camera.elevation = self.args.camera_distance, 180, -50

    def reset(self, seed: int) -> None:
        self.dice = own_code.Dice(seed)
        with self.dice, own_code.games_own_errors(self.args.env_id):
            self.observation, _ = self.env.reset(seed=seed)
        self.data = self.task.data
        if self.task.model is not self.model:
            self.take_scene()

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        """Actions in [-1, 1] -> the reward, whether it is a success, and whether the episode is over."""
        scaled = self.space.low + (action + 1) / 2 * (self.space.high - self.space.low)
        with self.dice, own_code.games_own_errors(self.args.env_id):
            self.observation, reward, terminated, truncated, info = self.env.step(scaled.astype(self.space.dtype))
        if self.task.model is not self.model or self.task.data is not self.data:
            raise GameError(f"{self.args.env_id} builds its MuJoCo model anew within an episode: do that at a reset")
        success = info.get("is_success", info.get("success", float(reward) > 0))
        return float(reward), bool(success), terminated or truncated

    def proprioception(self) -> np.ndarray:
        """The positions and speeds of the robot's joints. An object's would give it away."""
        joints = [self.data.joint(j) for j in np.flatnonzero(self.slot_of_body[self.model.jnt_bodyid] == 0)]
        return np.concatenate([[], *(joint.qpos for joint in joints), *(joint.qvel for joint in joints)])

    def look(self) -> dict[str, Any]:
        """What the agent gets, and the ground truth by which `measure` scores it."""
        self.renderer.update_scene(self.data, self.camera, self.shown)
        self.renderer.disable_segmentation_rendering()
        frame = self.renderer.render()
        self.renderer.enable_segmentation_rendering()
        index, kind = self.renderer.render().transpose(2, 0, 1)
        is_geom = kind == int(self.mujoco.mjtObj.mjOBJ_GEOM)  # NumPy would ask the enum about each pixel in turn
        pairs = self.data.contact.geom[(self.data.contact.geom >= 0).all(1)]  # (contacts, 2)
        return {
            "frame": frame,
            "masks": self.slot_of_geom[index * is_geom] * is_geom,
            "q": self.proprioception().astype(np.float32),
            "contact": (self.is_robot[pairs].any(1) & self.slot_of_geom[pairs].any(1)).any(),
            "position": self.data.xpos[self.bodies],
            "orientation": self.data.xquat[self.bodies],
        }

    def play(self, policy: Callable[..., np.ndarray], seed: int, most_steps: int | None = None) -> tuple[Episode, bool]:
        """An episode, or its first `most_steps`, and whether it is whole. `policy` takes a frame and q."""
        self.reset(seed)
        no_action = np.zeros(self.space.shape, np.float32)
        steps: list[Any] = [self.look() | {"action": no_action, "reward": 0.0, "success": False, "first": True}]
        done = False
        while not done and len(steps) - 1 != most_steps:
            if len(steps) > (limit := self.args.eval_max_steps):
                raise GameError(f"an episode of {self.args.env_id} outlasts {limit:,} steps: raise --eval-max-steps")
            action = policy(steps[-1]["frame"], steps[-1]["q"])
            if not np.isfinite(action).all():
                raise GameError("an action is not finite: begin again with a lower --learning-rate and a new --run-dir")
            reward, success, done = self.step(action)
            steps.append(self.look() | {"action": action, "reward": reward, "success": success, "first": False})
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}, done

    @staticmethod
    def measure(episode: Episode) -> dict[str, float]:
        """The paper's measures of one episode: the share of steps with contact, and the objects' paths in m and rad."""
        turns = (episode["orientation"][1:] * episode["orientation"][:-1]).sum(2)  # the cosines of half their angles
        return {
            "return": float(episode["reward"].sum()),
            "success_rate": float(episode["success"].any()),
            "contact_rate": float(episode["contact"][1:].mean()),
            "positional_displacement": float(np.linalg.norm(np.diff(episode["position"], axis=0), axis=2).sum()),
            "angular_displacement": float(2 * np.arccos(np.abs(turns).clip(max=1)).sum()),
        }

    @staticmethod
    def count_overlap(guess: np.ndarray, episode: Episode) -> np.ndarray:
        """Pixels in the intersection and in the union of the masks: a row for unmoved objects, and one for moved."""
        moved = np.linalg.norm(episode["position"] - episode["position"][0], axis=2) > MOVED  # (T, objects)
        slots = 1 + np.arange(moved.shape[1])[:, None, None]
        ours, true = guess[:, None] == slots, episode["masks"][:, None] == slots
        pixels = np.stack([(ours & true).sum((2, 3)), (ours | true).sum((2, 3))], 2)
        return np.stack([pixels[~moved].sum(0), pixels[moved].sum(0)])

    def close_renderer(self) -> None:
        if self.renderer:
            self.renderer.close()

    def close(self) -> None:
        self.close_renderer()
        self.env.close()


class FetchPush(Robot):
    """As in the original's tasks, the cube starts nearly in one place, and a fixed goal pays only on success."""

    CUBE = (0.08, 0.0)  # metres from the gripper's start, ahead and to its left
    JITTER = 0.01
    GOAL = 0.12  # metres from the cube's start
    RIM = 0.19  # and from there to each wall
    REACH = RIM - 0.07  # for the gripper, which nearer to a wall could pin the cube against it
    STRIDE = 0.05  # how far an action of 1 sends the gripper
    UNSEEN = ("mocap", "base_link", "estop_link", "laser_link")  # a marker, and parts behind the table that draw slowly

    def __init__(self, args: Any, env: gym.Env) -> None:
        task: Any = env.unwrapped
        self.centre = task.initial_gripper_xpos[:2] + self.CUBE
        if args.rim:
            self.add_rim(task)
        for name in self.UNSEEN:
            its_geoms = task.model.geom_bodyid == task.model.body(f"robot0:{name}").id
            task.model.geom_group[its_geoms] = 5  # a group that is not drawn
        super().__init__(args, env)

    def add_rim(self, task: Any) -> None:
        """Four planes that only the cube meets, on a table that is long enough for them."""
        mujoco = import_mujoco()
        spec = mujoco.MjSpec.from_file(task.fullpath)
        (cube,), (table,) = (spec.body(name).geoms for name in ("object0", "table0"))
        cube.contype |= 2
        table.pos[0] += 0.05
        table.size[0] += 0.05
        for side in map(np.array, SIDES.values()):
            wall = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(1, 1, 1), group=5)
            wall.contype, wall.conaffinity = 0, 2
            wall.pos[:2] = self.centre + self.RIM * side
            mujoco.mju_quatZ2Vec(wall.quat, np.append(-side, 0.0))
        model = spec.compile()
        model.eq_data[:] = task.model.eq_data  # the weld by which the task steers the gripper
        task.model, task.data = model, mujoco.MjData(model)

    @property
    def code(self) -> str:
        return our_code()

    def reset(self, seed: int) -> None:
        super().reset(seed)
        jitter = self.task.np_random.uniform(-self.JITTER, self.JITTER, 2)
        self.data.joint("object0:joint").qpos[:2] = self.centre + jitter
        self.task.goal[:2] = self.centre + self.GOAL * np.array(SIDES[self.args.goal])
        self.mujoco.mj_forward(self.model, self.data)
        self.observation = self.task._get_obs()

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        if self.args.rim:
            place = self.observation["observation"][:2] - self.centre
            target = (place + self.STRIDE * action[:2]).clip(-self.REACH, self.REACH)
            action = np.append((target - place) / self.STRIDE, action[2:]).clip(-1, 1)
        reward, success, done = super().step(action)
        return reward + 1, success, done  # 1 while the cube is within 5 cm of the goal, and else 0

    def proprioception(self) -> np.ndarray:
        """The gripper's place and speed, and its fingers', in tenths of a metre."""
        observation = self.observation["observation"]
        place = observation[:3] - self.task.initial_gripper_xpos
        return 10 * np.concatenate([place, observation[9:11], observation[20:]])
