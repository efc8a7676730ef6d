"""Crafter 1.8.3, frame for frame, several times as fast. Optional: crafter_game.py uses it if it can be imported.

Worlds are made, nearby creatures are found and frames are drawn in numba. What creatures do, how they come and go, and
all crafting and achievements remain the `crafter` package's own code. Maps and tiles are indexed [x, y], as there.
"""

import functools
import importlib.metadata
import math
from typing import Any

import crafter
import numba
import numpy as np
from crafter import constants, engine, objects
from opensimplex import internals as noise_module
from opensimplex.internals import _init as noise_tables
from opensimplex.internals import _noise3 as noise_at
from PIL import Image

if importlib.metadata.version("crafter") != "1.8.3":
    raise ImportError("crafter_fast.py matches crafter 1.8.3 only")

MATERIALS = (None, *constants.materials)
WATER, GRASS, STONE, PATH, SAND, TREE, LAVA, COAL, IRON, DIAMOND = range(1, 11)
THINGS = (objects.Player, objects.Cow, objects.Zombie, objects.Skeleton, objects.Arrow, objects.Plant)
COW, ZOMBIE, SKELETON = 1, 2, 3  # their places in THINGS
SIZE = 64  # tiles across the world
CHUNK = 12  # tiles across a chunk, within which creatures are balanced
ACTIVE = 18  # a creature this far from the player, or farther, stands still
TILE = 7  # pixels across a tile
COLUMNS, ROWS = 9, 7  # tiles of the world on screen; two rows of items lie below them
FRAME = 64  # pixels across a frame

# ------------------------------------------------------------------------------------------------------- Making a world


@numba.njit(cache=True)
def field(tables: Any, x: float, y: float, layer: int, scale: int) -> float:
    return noise_at(x / scale, y / scale, layer, tables[0], tables[1])


@numba.njit(cache=True)
def beats(dice: Any, threshold: float) -> bool:
    """Roll the next of the dice, which are uniform numbers and a count of those used."""
    rolls, used = dice
    used[0] += 1
    return rolls[used[0] - 1] > threshold


@numba.njit(cache=True)
def inside_mountain(tables: Any, dice: Any, x: int, y: int, height: float) -> tuple[int, bool]:
    """The material, and whether it is a tunnel."""
    if height > 0.3 and field(tables, x, y, 6, 7) > 0.15:
        return PATH, False
    if field(tables, 2 * x, y / 5, 7, 3) > 0.4 or field(tables, x / 5, 2 * y, 7, 3) > 0.4:
        return PATH, True
    if field(tables, x, y, 1, 8) > 0 and beats(dice, 0.85):
        return COAL, False
    if field(tables, x, y, 2, 6) > 0.4 and beats(dice, 0.75):
        return IRON, False
    if height > 0.18 and beats(dice, 0.994):
        return DIAMOND, False
    return LAVA if height > 0.3 and field(tables, x, y, 6, 5) > 0.35 else STONE, False


@numba.njit(cache=True)
def terrain(tables: Any, dice: Any, x: int, y: int, from_start: float) -> tuple[int, bool]:
    """The material, and whether it is a tunnel."""
    clearing = 1 / (1 + math.exp(-(4 - from_start + 2 * field(tables, x, y, 8, 3))))
    if clearing > 0.5:
        return GRASS, False
    wetness = field(tables, x, y, 3, 15) + 0.15 * field(tables, x, y, 3, 5) + 0.1 - 2 * clearing
    height = (field(tables, x, y, 0, 15) + 0.3 * field(tables, x, y, 0, 5)) / 1.3 - (4 * clearing + 0.3 * wetness)
    if height > 0.15:
        return inside_mountain(tables, dice, x, y, height)
    if 0.25 < wetness <= 0.35 and field(tables, x, y, 4, 9) > -0.2:
        return SAND, False
    if wetness > 0.3:
        return WATER, False
    return TREE if field(tables, x, y, 5, 7) > 0 and beats(dice, 0.8) else GRASS, False


@numba.njit(cache=True)
def lay_out(tables: Any, dice: Any, materials: np.ndarray) -> np.ndarray:
    """Fill in the materials. Returns a map of the first creatures, with 0 for none."""
    tunnels, creatures = np.zeros((SIZE, SIZE), np.bool_), np.zeros((SIZE, SIZE), np.uint8)
    squares = (np.arange(SIZE) - SIZE // 2) ** 2
    from_start = np.sqrt(squares[:, None] + squares)
    for x, y in np.ndindex(SIZE, SIZE):
        materials[x, y], tunnels[x, y] = terrain(tables, dice, x, y, from_start[x, y])  # type: ignore[arg-type]
    for x, y in np.ndindex(SIZE, SIZE):
        if materials[x, y] not in (GRASS, PATH, SAND):
            continue
        if from_start[x, y] > 3 and materials[x, y] == GRASS and beats(dice, 0.985):
            creatures[x, y] = COW
        elif from_start[x, y] > 10 and beats(dice, 0.993):
            creatures[x, y] = ZOMBIE
        elif tunnels[x, y] and beats(dice, 0.95):
            creatures[x, y] = SKELETON
    return creatures


def populate(world: "World", player: Any) -> None:
    """numba cannot use the world's generator. So it is lent more than enough numbers, and those used are spent."""
    tables = noise_tables(world.random.randint(0, 2**31 - 1))
    before, used = world.random.get_state(), np.zeros(1, np.int64)
    creatures = lay_out(tables, (world.random.random_sample(6 * SIZE**2), used), world._mat_map)
    world.random.set_state(before)
    world.random.random_sample(used[0])
    for x, y in np.argwhere(creatures):
        kind = THINGS[creatures[x, y]]
        world.add(kind(world, (x, y)) if kind is objects.Cow else kind(world, (x, y), player))


# --------------------------------------------------------------------------------------------------- Keeping the world


class Area(np.ndarray):
    """A mask that knows its sum, for which the balancing of creatures asks a hundred times in a row."""

    total: int

    def sum(self) -> int:  # type: ignore[override]
        return self.total


class World(engine.World):
    """The package's maps, reached with Python's integers, which for one tile are far quicker than numpy's."""

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.kinds = bytearray(1)  # each object's number in the semantic map, by its index
        self.areas: dict[tuple[Any, ...], Area] = {}

    def add(self, thing: Any) -> None:
        super().add(thing)
        self.kinds.append(len(MATERIALS) + THINGS.index(type(thing)))

    def move(self, thing: Any, pos: Any) -> None:
        if thing.removed:
            return
        pos = np.array(pos)
        old, new = tuple(thing.pos.tolist()), tuple(pos.tolist())
        self._obj_map[new], self._obj_map[old] = self._obj_map[old], 0
        if (old[0] // CHUNK, old[1] // CHUNK) != (new[0] // CHUNK, new[1] // CHUNK):
            self._chunks[self.chunk_key(old)].remove(thing)
            self._chunks[self.chunk_key(new)].add(thing)
        thing.pos = pos

    def chunk_key(self, pos: Any) -> tuple[int, int, int, int]:
        return super().chunk_key((int(pos[0]), int(pos[1])))

    def __getitem__(self, pos: Any) -> tuple[str | None, Any]:
        x, y = pos.tolist() if isinstance(pos, np.ndarray) else pos
        if not (0 <= x < SIZE and 0 <= y < SIZE):
            return None, None
        return MATERIALS[self._mat_map.item(x, y)], self._objects[self._obj_map.item(x, y)]

    def __setitem__(self, pos: Any, material: str) -> None:
        super().__setitem__(pos, material)
        self.areas.clear()

    def mask(self, *chunk_and_material: Any) -> Area:
        area = self.areas.get(chunk_and_material)
        if area is None:
            area = self.areas[chunk_and_material] = super().mask(*chunk_and_material).view(Area)
            area.total = int(np.count_nonzero(area))
        return area


@numba.njit(cache=True)
def active_objects(indices: np.ndarray, x: int, y: int) -> np.ndarray:
    """The indices of the objects that are near enough to (x, y) to act, oldest first."""
    found = [
        indices[i, j]
        for i in range(max(0, x - ACTIVE), min(SIZE, x + ACTIVE))
        for j in range(max(0, y - ACTIVE), min(SIZE, y + ACTIVE))
        if indices[i, j] and abs(i - x) + abs(j - y) < ACTIVE
    ]
    return np.sort(np.array(found))


@numba.njit(cache=True)
def semantic_map(materials: np.ndarray, indices: np.ndarray, kinds: bytearray) -> np.ndarray:
    semantic = materials.flatten()
    for place, index in enumerate(indices.ravel()):
        if index:
            semantic[place] = kinds[index]
    return semantic.reshape(SIZE, SIZE)


# -------------------------------------------------------------------------------------------------------------- Drawing

WAYS = ("left", "right", "up", "down")
SPRITES = (None, "cow", "zombie", "skeleton", "plant", "plant-ripe", "player-sleep")
SPRITES += tuple(f"{thing}-{way}" for thing in ("player", "arrow") for way in WAYS)  # type: ignore[assignment]
NIGHT_TINT, SLEEP_TINT = (0, 16, 64), (0, 0, 16)
NO_NOISE = np.empty((0, 0))


@functools.cache
def palette() -> tuple[np.ndarray, ...]:
    """Everything that `paint` looks up, made by the package's and Pillow's own code so that it rounds as they do."""
    textures, unit = engine.Textures(constants.root / "assets"), (TILE, TILE)
    tiles = np.full((len(MATERIALS), len(SPRITES), TILE, TILE, 3), 127, np.uint8)  # beyond the world's edge: grey
    for m, s in np.ndindex(tiles.shape[:2]):
        if MATERIALS[m]:
            engine._draw(tiles[m, s], (0, 0), textures.get(MATERIALS[m], unit))
        if SPRITES[s]:
            engine._draw_alpha(tiles[m, s], (0, 0), textures.get(SPRITES[s], unit))

    draw_items = engine.ItemView(textures, (COLUMNS, 2))
    items = np.stack([draw_items(dict.fromkeys(constants.items, amount), unit) for amount in range(10)])

    greys, colours = (Image.fromarray(x) for x in np.indices((256, 256), np.uint8))
    faded = np.array(Image.blend(greys, colours, 0.4))  # [a pixel's grey, one of its colours] -> that colour at night
    vignette = engine.LocalView._vignette(None, (TILE * COLUMNS, TILE * ROWS), 0.5)
    return tiles, items, faded, np.ascontiguousarray(vignette)


@numba.njit(cache=True)
def grey_of(red: int, green: int, blue: int) -> int:
    """Pillow's luma, in its fixed-point form."""
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


@numba.njit(cache=True, inline="always")
def lit(red: int, green: int, blue: int, daylight: float, haze: float, noise: float, faded: np.ndarray) -> Any:
    """A pixel between its own colours and the night's, which are noisy, faded and blue."""
    r = int((1 - haze) * red + haze * noise)
    g = int((1 - haze) * green + haze * noise)
    b = int((1 - haze) * blue + haze * noise)
    grey, dark = grey_of(r, g, b), 1 - daylight
    return (
        int(daylight * red + dark * (0.5 * (faded[grey, r] + NIGHT_TINT[0]))),
        int(daylight * green + dark * (0.5 * (faded[grey, g] + NIGHT_TINT[1]))),
        int(daylight * blue + dark * (0.5 * (faded[grey, b] + NIGHT_TINT[2]))),
    )


@numba.njit(cache=True)
def paint(
    palette: Any, shown: np.ndarray, amounts: Any, daylight: float, noise: np.ndarray, asleep: bool
) -> np.ndarray:
    """The frame, indexed [y, x], of the materials and sprites that are `shown`, (2, COLUMNS, ROWS), and the items."""
    tiles, items, faded, vignette = palette
    frame = np.zeros((FRAME, FRAME, 3), np.uint8)
    painted = np.empty_like(tiles)  # without noise, a kind of tile looks the same everywhere, and so is lit only once
    is_painted = np.zeros(tiles.shape[:2], np.bool_)
    for column, row in np.ndindex(COLUMNS, ROWS):
        kind = shown[0, column, row], shown[1, column, row]
        tile, out = tiles[kind], painted[kind]
        left, top = TILE * column, TILE * row
        if len(noise) or not is_painted[kind]:
            is_painted[kind] = True
            for i, j in np.ndindex(TILE, TILE):
                x, y = left + i, top + j
                haze, speck = (2 * (0.5 - daylight) * vignette[x, y], noise[x, y]) if len(noise) else (0.0, 0.0)
                r, g, b = lit(tile[i, j, 0], tile[i, j, 1], tile[i, j, 2], daylight, haze, speck, faded)
                if asleep:
                    grey = grey_of(r, g, b)
                    r, g, b = (grey + SLEEP_TINT[0]) // 2, (grey + SLEEP_TINT[1]) // 2, (grey + SLEEP_TINT[2]) // 2
                out[i, j, 0], out[i, j, 1], out[i, j, 2] = r, g, b
        stamp(frame, out, left, top)

    for item, amount in enumerate(amounts):
        left, top = TILE * (item % COLUMNS), TILE * (item // COLUMNS)
        if amount:
            stamp(frame, items[amount, left : left + TILE, top : top + TILE], left, TILE * ROWS + top)
    return frame


@numba.njit(cache=True, inline="always")
def stamp(frame: np.ndarray, tile: np.ndarray, left: int, top: int) -> None:
    for j in range(TILE):
        for i in range(TILE):
            for channel in range(3):
                frame[top + j, left + i, channel] = tile[i, j, channel]


@numba.njit(cache=True)
def on_screen(materials: np.ndarray, indices: np.ndarray, x: int, y: int) -> np.ndarray:
    """The materials and the objects' indices around (x, y): (2, COLUMNS, ROWS), with 0 beyond the world's edge."""
    shown = np.zeros((2, COLUMNS, ROWS), np.int64)
    for column, row in np.ndindex(COLUMNS, ROWS):
        i, j = x + column - COLUMNS // 2, y + row - ROWS // 2
        if 0 <= i < SIZE and 0 <= j < SIZE:
            shown[0, column, row], shown[1, column, row] = materials[i, j], indices[i, j]
    return shown


# ------------------------------------------------------------------------------------------------------------- The game


class Game(crafter.Env):
    """`crafter.Env` with its default sizes. As in crafter_game.py, creatures are sorted before one despawns."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self._world = self._local_view._world = World((SIZE, SIZE), constants.materials, (CHUNK, CHUNK))
        self._sem_view = self.semantic

    def reset(self) -> np.ndarray:
        self._episode += 1
        self._step, self._unlocked = 0, set[str]()
        self._world.reset(hash((self._seed, self._episode)) % (2**31 - 1))
        self._update_time()
        self._player = objects.Player(self._world, (SIZE // 2, SIZE // 2))
        self._last_health = self._player.health
        self._world.add(self._player)
        populate(self._world, self._player)
        return self._obs()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, dict[str, Any]]:
        world, player = self._world, self._player
        self._step += 1
        self._update_time()
        existing = len(world._objects)  # what appears in this step waits for the next
        player.action = constants.actions[action]
        player.update()
        for index in active_objects(world._obj_map, *player.pos.tolist())[1:].tolist():  # the first is the player
            if index < existing:
                world._objects[index].update()
        if self._step % 10 == 0:
            for chunk, things in world.chunks.items():
                self._balance_chunk(chunk, sorted(things, key=lambda thing: thing.pos.tolist()))

        achieved = {name for name, count in player.achievements.items() if count}
        reward = (player.health - self._last_health) / 10 + (achieved != self._unlocked)
        self._last_health, self._unlocked = player.health, achieved
        dead = player.health <= 0
        info = {"inventory": dict(player.inventory), "achievements": dict(player.achievements), "reward": reward}
        info |= {"discount": float(not dead), "semantic": self.semantic(), "player_pos": player.pos}
        return self._obs(), reward, dead or bool(self._length and self._step >= self._length), info

    def semantic(self) -> np.ndarray:
        return semantic_map(self._world._mat_map, self._world._obj_map, self._world.kinds)

    def _update_time(self) -> None:
        super()._update_time()
        self._world.daylight = float(self._world.daylight)  # the balancing does a hundred sums with it

    def _obs(self) -> np.ndarray:
        world, player = self._world, self._player
        shown = on_screen(world._mat_map, world._obj_map, *player.pos.tolist())
        things = shown[1].reshape(-1)
        for place in things.nonzero()[0].tolist():
            things[place] = SPRITES.index(world._objects[things[place]].texture)
        noise = world.random.uniform(32, 127, (TILE * COLUMNS, TILE * ROWS)) if world.daylight < 0.5 else NO_NOISE
        return paint(palette(), shown, bytes(player.inventory.values()), world.daylight, noise, player.sleeping)


def forget_machine_code() -> None:
    """Empty numba's cache of these functions and of the noise's, so that each is compiled again."""
    for function in [*globals().values(), *vars(noise_module).values()]:
        if numba.extending.is_jitted(function):
            function.recompile()
