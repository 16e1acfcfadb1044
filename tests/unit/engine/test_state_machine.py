"""Searches the engine's states for a wrong answer, a lost change or a hang. Every run takes the same course."""

from hypothesis import HealthCheck, settings
from hypothesis import Phase as Search
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from stoker.domain.rollout import Plan, RolloutState
from stoker.domain.status import WorkerState
from support.engine_machine import SET_UPS, EngineMachine, versions

TestEngine = EngineMachine.TestCase
TestEngine.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Search.generate, Search.shrink],
    max_examples=150,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)


class OnDemandMachine(EngineMachine):
    on_demand = True


TestOnDemand = OnDemandMachine.TestCase
TestOnDemand.settings = settings(TestEngine.settings, max_examples=60)


class RolloutMachine(EngineMachine):
    """Begins in a rollout, since single steps seldom add up to one."""

    @initialize(on_demand=st.booleans(), shadow=st.booleans(), **SET_UPS)
    def start(self, on_demand, shadow, **set_up):
        self.on_demand = on_demand
        super().start(**set_up)
        self.traffic_flows(1, None)
        self.the_operator_starts_a_rollout(shadow and self.idempotent and not self.has_sequences, 50, loads=True)

    def other_version(self):
        return "2" if "1" in self.confirmed and self.engine.describe("m").spec.version == "1" else "1"

    @rule(shadow=st.booleans(), percent=st.sampled_from([25, 50, 99]), loads=st.booleans())
    def the_operator_starts_a_rollout(self, shadow, percent, loads):
        version, plan = self.other_version(), Plan(percent, shadow, step_seconds=0, step_requests=4)
        self.the_operator_registers(version, 1, wait=False)
        if not self.order(lambda: self.engine.rollouts.start("m", version, plan)).result():
            self.scaled_by_rollouts.add(version)
            for _ in range(3 * loads):
                self.traffic_flows(0, None)

    @rule(rounds=st.sampled_from([1, 4, 12]), failing=st.none() | versions)
    def traffic_flows(self, rounds, failing):
        """Enough for a rollout to reach a verdict. The version `failing` raises on every call."""
        for round in range(rounds):
            for sequence in range(3):
                self.requests_arrive(2, None, sequence, starts=round % 2)
            self.do(lambda: self.serve_all(failing))
            self.do(lambda: self.serve_all(failing))
            self.time_passes(0.15)
        self.do(lambda: self.serve_all(failing))
        self.time_passes(0.15)

    @rule()
    def the_operator_rolls_back(self):
        if not self.confirmed:
            return
        rollout, default = self.rollout(), self.engine.describe("m").spec.version
        self.scaled_by_rollouts.add(self.other_version())  # one without workers is given some
        task = self.order(lambda: self.engine.rollouts.roll_back("m"))
        if rollout:
            assert self.engine.rollouts.status("m").state is RolloutState.CANCELLED
            assert self.engine.describe("m").spec.version == default
        elif task.done() and not task.result():
            assert self.engine.describe("m").spec.version != default
            assert self.order(lambda: self.engine.rollouts.roll_back("m")).result()  # the bad version stays out

    @rule()
    def the_server_is_killed_and_restarted(self):
        def roles():
            return {each.version: (each.was_default, each.rollout) for each in self.engine.saved_models().get("m", ())}

        before, rollout = roles(), self.rollout()
        super().the_server_is_killed_and_restarted()
        if rollout and rollout.version in self.away:
            self.time_passes(0.15)
            assert self.engine.rollouts.status("m").state is RolloutState.ROLLED_BACK
        else:
            assert roles() == before and bool(self.rollout()) == bool(rollout)

    @invariant()
    def the_disk_has_the_rollout_that_is_running_and_no_other(self):
        rollout = self.rollout()
        plans = {each.version: each.rollout for each in self.on_disk if each.rollout}
        assert [*plans] == ([rollout.version] if rollout else [])
        if rollout and rollout.state is RolloutState.RUNNING:
            assert (plans[rollout.version].percent, plans[rollout.version].shadow) == (rollout.percent, rollout.shadow)
            assert self.engine.describe("m").spec.version == rollout.from_version


TestRollouts = RolloutMachine.TestCase
TestRollouts.settings = settings(TestEngine.settings, max_examples=60, stateful_step_count=30)


def test_a_restart_keeps_the_workers_that_an_operator_chose_during_a_rollout():
    machine = RolloutMachine()
    try:
        machine.start(on_demand=False, shadow=False, workers=3, batch_size=1, idempotent=False, mode="plain")
        machine.the_operator_scales("2", 0)
        machine.the_server_is_killed_and_restarted()
        assert machine.rollout() and machine.engine.describe("m", "2").tuning.min_workers == 0
    finally:
        machine.teardown()


def test_the_first_worker_with_new_code_takes_over_from_all_the_old_ones():
    """The search seldom gets several workers loaded before the source changes."""
    machine = EngineMachine()
    try:
        machine.start(workers=3, batch_size=1, idempotent=False, mode="plain")
        for _ in range(3):
            machine.a_load_ends(succeeds=True)
        machine.the_source_changes("1")
        machine.a_load_ends(succeeds=True)
        assert [worker.state for worker in machine.workers()].count(WorkerState.READY) == 1
        machine.one_version_takes_calls_with_one_kind_of_code()
    finally:
        machine.teardown()
