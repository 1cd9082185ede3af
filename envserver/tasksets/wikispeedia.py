"""Get from one Wikipedia article to another by following links, on SNAP's Wikispeedia graph."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from envserver import ConfigError, Player, Rollout, State, Task, Taskset, TasksetConfig, Toolset, metric, reward, stop
from envserver.tasksets._games.wiki_links import Graph, as_title, read_links

_SOURCE = "https://snap.stanford.edu/data/wikispeedia.html"
_BRIEF = """\
Get from the Wikipedia article "{start}" to the article "{target}", by following links with the tools. You have \
{moves} moves, and each call is one.

{page}"""


class RaceTask(Task):
    start: str
    target: str
    answer: list[str]
    """One shortest way: the links to click."""


class RaceConfig(TasksetConfig):
    data: Path | None = None
    """SNAP's links.tsv, or the folder that holds it."""
    size: NonNegativeInt = 1000
    """How many tasks there are, if the graph has that many."""
    distance: PositiveInt = 3
    """Clicks on the shortest way from the start to the target."""
    max_moves: PositiveInt = 20
    """Tool calls that the player has."""
    seed: int = 0
    """Chooses the articles."""

    @model_validator(mode="after")
    def _winnable(self) -> Self:
        if self.max_moves < self.distance:
            raise ValueError(f"{self.max_moves} moves cannot cover a distance of {self.distance}")
        return self


class RaceState(State):
    path: list[str] = Field(default_factory=list)
    moves: int = 0


class Browser(Toolset[RaceConfig]):
    def setup(self) -> None:
        self.graph = _read_graph(self.config)

    async def setup_task(self, task: RaceTask, rollout: Rollout[RaceState]) -> None:
        self.target = task.target
        rollout.state.path = [task.start]

    async def click(self, rollout: Rollout[RaceState], link: str) -> str:
        """Follow a link on the current article.

        Args:
            link: The title of the article that it leads to.
        """
        path = self._move(rollout.state)
        links = self.graph.get(path[-1], [])
        loosely = as_title(link.strip(' "[]')).casefold()
        matches = [link] if link in links else [title for title in links if title.casefold() == loosely]
        if not matches:
            raise ValueError(f'"{path[-1]}" has no link to {link!r}')
        path.append(matches[0])
        return _page(self.graph, path[-1])

    async def back(self, rollout: Rollout[RaceState]) -> str:
        """Return to the article before this one."""
        path = self._move(rollout.state)
        if len(path) == 1:
            raise ValueError("this is the first article")
        path.pop()
        return _page(self.graph, path[-1])

    def _move(self, state: RaceState) -> list[str]:
        """Count a move and return the path so far. Refuse once the game is over, since a reply can hold many calls."""
        if state.path[-1] == self.target or state.moves >= self.config.max_moves:
            raise ValueError("the game is over")
        state.moves += 1
        return state.path


class Wikispeedia(Taskset[RaceTask, RaceConfig]):
    """Get from one Wikipedia article to another by following links."""

    state = RaceState
    toolsets = (Browser,)

    def load_tasks(self) -> Iterator[RaceTask]:
        config, graph = self.config, _read_graph(self.config)
        for start, *way in islice(_races(graph, config), config.size):
            prompt = _BRIEF.format(start=start, target=way[-1], moves=config.max_moves, page=_page(graph, start))
            yield RaceTask(prompt=prompt, start=start, target=way[-1], answer=way)

    @stop
    async def game_over(self, task: RaceTask, rollout: Rollout[RaceState]) -> bool:
        return rollout.state.path[-1] == task.target or rollout.state.moves >= self.config.max_moves

    @reward
    async def arrived(self, task: RaceTask, rollout: Rollout[RaceState]) -> bool:
        return rollout.state.path[-1] == task.target

    @metric
    async def moves(self, task: RaceTask, rollout: Rollout[RaceState]) -> int:
        return rollout.state.moves

    async def solve(self, task: RaceTask, player: Player) -> None:
        for link in task.answer:
            await player.call("click", {"link": link})


def _page(graph: Graph, title: str) -> str:
    return "\n".join([f'You are on "{title}". Its links:', *graph.get(title, ["(none)"])])


def _read_graph(config: RaceConfig) -> Graph:
    if config.data is None:
        raise ConfigError(f"unpack wikispeedia_paths-and-graph.tar.gz from {_SOURCE}, and pass it as --taskset.data")
    return read_links(config.data / "links.tsv" if config.data.expanduser().is_dir() else config.data)


def _races(graph: Graph, config: RaceConfig) -> Iterator[list[str]]:
    """Generate shortest paths, no two between the same articles. Every article starts one before any starts two."""
    generator, used = random.Random(config.seed), set[tuple[str, str]]()
    starts = generator.sample(list(graph), len(graph))
    while starts:
        again = []
        for start in starts:
            came_from, furthest = _explore(graph, start, config.distance)
            if targets := [target for target in furthest if (start, target) not in used]:
                way = [generator.choice(targets)]
                used.add((start, way[0]))
                again.append(start)
                while way[0] != start:
                    way.insert(0, came_from[way[0]])
                yield way
        starts = again
    if not used:
        raise ConfigError(f"{config.data} has no two articles that are {config.distance} clicks apart")


def _explore(graph: Graph, start: str, distance: int) -> tuple[dict[str, str], list[str]]:
    """Search breadth-first. Return how each article within `distance` is reached, and those exactly that far."""
    came_from, frontier = {start: start}, [start]
    for _ in range(distance):
        found = {link: title for title in frontier for link in graph.get(title, ()) if link not in came_from}
        came_from |= found
        frontier = list(found)
    return came_from, frontier
