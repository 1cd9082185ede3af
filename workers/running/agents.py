"""The agents of one rollout: their sessions and traces, and what a taskset sees of them."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NoReturn

from msgspec.structs import replace

from envserver.protocol.output import POLICY, Branch, Message, Turn
from envserver.protocol.request import Sampling
from envserver.workers.authoring.rollout import Answer, MessageTree, Rollout, record_of
from envserver.workers.authoring.taskset import is_agent
from envserver.workers.config import SideModel
from envserver.workers.errors import HarnessError, InferenceError, ReplayDiverged, provoked
from envserver.workers.inference.calls import Model
from envserver.workers.options import nearest
from envserver.workers.running.services import Services
from envserver.workers.session.outcome import Outcome
from envserver.workers.session.refusals import could_be_about_text
from envserver.workers.session.replay import Replay
from envserver.workers.session.session import CallSettings, Session
from envserver.workers.session.trace import Trace
from envserver.workers.timing.time_limit import TimeLimit


class Agents:
    """Each agent has a trace of its own, so no agent's tokens can extend a branch of another."""

    replay: Replay | None = None

    def __init__(
        self,
        names: tuple[str, ...],
        model: Model,
        settings: CallSettings,
        services: Services,
        rollout: Rollout,
        outcome: Outcome,
        prompt: str | list[Message] | None,
        stop_reason: Callable[[], Awaitable[str | None]] | None,
    ) -> None:
        self.names = names
        """The trained agents: the taskset's, as far as the harness trains them, and their copies."""
        self.sessions: dict[str, Session] = {}
        self.traces: dict[str, Trace] = {}
        """Those of the sessions, and of judges and the simulated user."""
        self.branches: list[Branch] = []
        self.outcome = outcome
        self.prompt = prompt
        self.stop_reason = stop_reason
        self._declared = names
        self._model = model
        self._settings = settings
        self._services = services
        self._rollout = rollout
        self._record = record_of(rollout)
        if names != (POLICY,):  # a reward that failed over a silent agent would let the other escape its score
            self._record.trees = {name: MessageTree([], []) for name in names}

    def session(self, name: str | None = None, train: bool | None = None, model: str | None = None) -> Session:
        """Return an agent's session, which its first use makes. With no name, it is the taskset's first agent's."""
        name = self._declared[0] if name is None else name
        if (session := self.sessions.get(name)) is None:
            session = self.sessions[name] = self._new_session(name, train is not False, model)
        elif train not in (None, session.trace.is_trained):
            self._refuse(f"the agent {name!r} was first used with train={not train}")
        elif model is not None and self._side_model(model).model not in (None, session.model):
            self._refuse(f"the agent {name!r} was first used with the model {session.model!r}")
        return session

    async def ask(self, name: str, side: SideModel, messages: list[Message]) -> Answer:
        """Call a judge's or a simulated user's model, and record the call as an untrained agent's turn.

        Unlike a session's call, it may come after the rollout has ended, and its failure is the caller's to judge.
        """
        while name in self.sessions or name in self.names:
            name += "'"
        model, request = self._services.untrained_request(side, messages, self._rollout.id)
        if (trace := self.traces.get(name)) is None:
            trace = self.traces[name] = Trace(name, untrained_model=request.model)
        limit = TimeLimit.innermost()
        try:
            is_running = not self.outcome.is_over
            # A judge with an endpoint of its own is always asked anew.
            replay = self.replay if is_running or not side.inference_url else None
            recorded = replay.reply(name, messages, is_running=is_running) if replay else None
            with self.outcome.time_limit.stopped():
                reply = recorded or await model.generate(request, limit)
        except ReplayDiverged as fault:
            self.outcome.fail(fault)
            raise
        except InferenceError as fault:
            provoked(fault, could_be_about_text(fault))
            raise
        trace.add_turn(trace.add_messages(messages), None, reply, replayed=recorded is not None)
        trace.turns[-1].after = self._rollout.turns + self.outcome.is_over
        usage = reply.usage
        return Answer(reply.message["content"], reply.finish_reason, usage.prompt_tokens, usage.completion_tokens)

    def rewarded(self, named: Collection[str] | None) -> Sequence[str]:
        """List who gets a reward. If the rewards `named` agents, one that took no turn has to be among those."""
        if not named:
            return self.names
        return [name for name in self.names if name in named or (name in self.traces and self.traces[name].turns)]

    # What a session calls.

    @property
    def turns(self) -> int:
        return self._rollout.turns

    def show_messages(self, trace: Trace) -> None:
        graph, record = trace.graph, self._record
        if graph.forked or record.trees or len(self.sessions) > 1 or trace.agent != POLICY:
            for each in (session.trace for session in self.sessions.values()):
                record.trees[each.agent] = MessageTree(
                    each.graph.messages, each.graph.parents, each.main, each.reply, each.is_trained
                )
        if trace.is_trained:
            self._rollout.messages = graph.conversation(trace.main) if graph.forked else graph.messages

    def show_turn(self, trace: Trace, turn: Turn, new_input: int, *, is_main: bool) -> None:
        rollout = self._rollout
        if trace.is_trained:
            self._record.turns.append((turn, trace.graph.messages[turn.message]))
            rollout.turns += 1
            rollout.input_tokens += new_input
            rollout.output_tokens += turn.usage.completion_tokens
            if is_main:
                rollout.reply = trace.reply
        else:
            turn.after = rollout.turns
        self.show_messages(trace)

    def _new_session(self, name: str, train: bool, model_name: str | None) -> Session:
        if name in self.traces:
            self._refuse(f"{name!r} is the name under which this rollout's judge or user is saved")
        if train:
            if not is_agent(name, self._declared):
                self._refuse(f"the taskset trains no agent {name!r}; pass train=False, or {nearest(name, self.names)}")
            if model_name is not None:
                self._refuse(f"the agent {name!r} is trained, so its model is the trainer's; pass train=False")
            self.names += () if name in self.names else (name,)
            trace = self.traces[name] = Trace(name, self.branches)
            return Session(self._model, self._settings, self, trace)
        if self.names == (name,):
            self._refuse(f"the agent {name!r} is the only one left to train")
        self.names = tuple(each for each in self.names if each != name)
        own = self._settings
        like_policy = SideModel(
            model=own.model, temperature=own.sampling.temperature, max_tokens=own.sampling.max_tokens
        )
        side = like_policy if model_name is None else self._side_model(model_name)
        model, request = self._services.untrained_request(side, [], own.session_id)
        sampling = Sampling(max_tokens=side.max_tokens)
        settings = replace(own, model=request.model, sampling=sampling, max_staleness=None, untrained=request)
        trace = self.traces[name] = Trace(name, untrained_model=request.model)
        return Session(model, settings, self, trace)

    def _side_model(self, name: str) -> SideModel:
        models = self._services.config.models
        if name not in models:
            self._refuse(f"the operator has configured no model {name!r}; it needs --models.{name}.model")
        return models[name]

    def _refuse(self, problem: str) -> NoReturn:
        self.outcome.fail(fault := HarnessError(problem, retryable=False))
        raise fault
