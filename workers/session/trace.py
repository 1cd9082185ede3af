"""The record of an agent's model calls: its messages, its turns and its token branches."""

import copy
from collections.abc import Sequence

from envserver.protocol.output import (
    POLICY,
    Branch,
    Message,
    RoutedExperts,
    Turn,
    add_rows,
    branch_leads_to,
    extend_branch,
    label_branch,
)
from envserver.workers.inference.calls import Earlier, Generation, Tokens, Tools
from envserver.workers.inference.versions import Span
from envserver.workers.session.graph import ROOT, MessageGraph


class Trace:
    """One agent's record."""

    def __init__(self, agent: str = POLICY, branches: list[Branch] | None = None, untrained_model: str = "") -> None:
        self.agent = agent
        self.is_trained = not untrained_model
        self.untrained_model = untrained_model
        self.graph = MessageGraph()
        self.branches = [] if branches is None else branches
        """The rollout's, in one list so that a turn's `branch` is final. This agent extends only its own."""
        self.turns: list[Turn] = []
        self.input_tokens = 0
        """Tokens that were read and not sampled, each counted once per branch."""
        self.output_tokens = 0
        self.main = ROOT
        """The last message of the main conversation."""
        self.reply = ""
        """The text of its latest reply there."""
        self.prompt_length = 0
        """How many of the graph's messages the first call read."""
        self.drifts = 0
        """Calls whose messages continued a turn while their ids did not."""
        self.oldest_version: int | None = None
        self.tools: Tools = None
        """The latest that were offered."""
        self._by_reply: dict[int, tuple[Turn, Tools]] = {}
        self._tips: dict[int, int] = {}
        """The last reply in each of this agent's branches."""

    @property
    def forks(self) -> int:
        return max(0, len(self._tips) - 1)

    def add_messages(self, messages: list[Message]) -> int:
        node = self.graph.add(messages)
        self.prompt_length = self.prompt_length or len(self.graph.messages)
        return node

    def offer(self, tools: Tools) -> Tools:
        """Note the tools of a call, and return a copy that calls share for as long as the tools stay the same."""
        if tools and tools != self.tools:
            self.tools = copy.deepcopy(tools)
        return self.tools if tools else None

    def earlier(self, node: int, tools: Tools) -> Earlier | None:
        """Find the turn whose ids a call at `node` can go on from. Tools are in the prompt, so they must match."""
        turn, later = self.continued(node)
        if turn is None or turn.branch is None or self._by_reply[turn.message][1] != tools:
            return None
        return Earlier(self.branches[turn.branch].token_ids[: turn.end].tobytes(), turn.start, later)

    def count_new_tokens(self, node: int, prompt_ids: bytes) -> int:
        """Count the prompt tokens that are not already in a branch."""
        index = self._branch_for(node, prompt_ids, self.continued(node)[0])
        return len(prompt_ids) // 4 - (0 if index is None else len(self.branches[index]))

    def add_turn(self, node: int, tools: Tools, generation: Generation, *, replayed: bool = False) -> int:
        """Records a call whose messages end at `node`. Returns how many prompt tokens it added."""
        previous = self.continued(node)[0] if self.turns else None
        turn = Turn(generation.finish_reason, generation.usage, self.graph.add_reply(generation.message, node))
        turn.agent, turn.replayed, turn.constrained = self.agent, replayed, generation.is_constrained
        if generation.tokens:
            seen = self._place(turn, node, generation.tokens, previous)
            for rows in generation.arrays:
                add_rows(self.branches[turn.branch or 0], rows, turn.start)
            if generation.experts:
                self._add_experts(turn, generation.experts, previous)
        else:
            seen = previous.usage.prompt_tokens + previous.usage.completion_tokens if previous else 0
        self._add_versions(turn, generation.versions)
        self.turns.append(turn)
        self._by_reply[turn.message] = turn, tools
        new_input = max(0, generation.usage.prompt_tokens - seen)
        self.input_tokens += new_input
        self.output_tokens += generation.usage.completion_tokens
        return new_input

    def _add_versions(self, turn: Turn, versions: Sequence[Span]) -> None:
        for version, start, end in versions:
            self.oldest_version = version if self.oldest_version is None else min(version, self.oldest_version)
            if version and turn.branch is not None:
                label_branch(self.branches[turn.branch], version, turn.start + start, turn.start + end)

    def continued(self, node: int) -> tuple[Turn | None, int]:
        """Return the last turn of the conversation that ends at `node`, and how many messages follow its reply."""
        for later, ancestor in enumerate(self.graph.lineage(node)):
            if ancestor in self._by_reply:
                return self._by_reply[ancestor][0], later
        return None, 0

    def _place(self, turn: Turn, node: int, tokens: Tokens, previous: Turn | None) -> int:
        """Add a turn's tokens to the branch that they extend, or to a new one. Return its former length."""
        index = self._branch_for(node, tokens.prompt_ids, previous) if self._tips else None
        if previous and previous.branch is not None and index != previous.branch:
            self.drifts += not tokens.prompt_ids.startswith(self.branches[previous.branch].token_ids[: previous.end])
        if index is None:
            index = len(self.branches)
            self.branches.append(Branch(agent=self.agent))
        branch = self.branches[index]
        seen = len(branch)
        extend_branch(branch, *tokens, not turn.replayed)
        self._tips[index] = turn.message
        turn.branch, turn.start, turn.end = index, len(tokens.prompt_ids) // 4, len(branch)
        return seen

    def _branch_for(self, node: int, prompt_ids: bytes, previous: Turn | None) -> int | None:
        """Find a branch that the prompt starts with: the conversation's own, or else the longest."""
        own = previous.branch if previous and previous.message in self._tips.values() else None
        if own is not None and branch_leads_to(self.branches[own], prompt_ids):
            return own
        leading = [index for index in self._tips if branch_leads_to(self.branches[index], prompt_ids)]
        if leading:  # every image of one size has the same placeholder ids
            media = self.graph.media(node)
            leading = [index for index in leading if (its := self.graph.media(self._tips[index])) == media[: len(its)]]
        return max(leading, key=lambda index: len(self.branches[index]), default=None)

    def _add_experts(self, turn: Turn, given: RoutedExperts, previous: Turn | None) -> None:
        """Add a call's routed experts to its branch. Rows that it lacks come from the turn that it continued."""
        assert turn.branch is not None
        branch = self.branches[turn.branch]
        kept = branch.routed_experts = branch.routed_experts or RoutedExperts(bytearray(), given.dtype, [0])
        row = len(given.data) // given.shape[0]
        first = (turn.end - 1 - given.shape[0]) * row
        if len(kept.data) < first:
            assert previous
            assert previous.branch is not None
            source = self.branches[previous.branch].routed_experts
            assert source
            kept.data += memoryview(source.data)[len(kept.data) : first]
        kept.data += memoryview(given.data)[len(kept.data) - first :]
        kept.shape = [turn.end - 1, *given.shape[1:]]
