"""The engine keeps the wanted models served. It knows no protocol, no command and no platform.

Theory of operation
===================

Everything runs on one event loop. Blocking work goes to threads, and handlers run in worker processes.

Who owns what
-------------

    Engine                          engine.py             what adapters call
    ├── Registry                    registry.py           every version that is wanted, open or not
    │   └── Model                   model/model.py        one open version
    │       ├── OpenModel           intake.py             its files and packages
    │       ├── Dispatcher          model/dispatcher.py   its queue
    │       ├── FailureHandler      model/failures.py     what becomes of failed calls and lost workers
    │       ├── Recycler            model/recycler.py     when a working worker is replaced
    │       ├── GpuRecycler         model/gpu_recycler.py the same, for a leak of GPU memory
    │       └── Pool                workers/pool.py       how many workers run
    │           ├── GpuPlacement    workers/gpu_placement.py  which cards the next worker gets
    │           ├── Admitter        workers/admitter.py   whether there is room for another
    │           ├── Lifecycle       workers/lifecycle.py  the wait for each worker's load, drain and exit
    │           └── Worker          workers/worker.py     one worker's state and batches
    │               └── ProcessGroup  process/group.py    its processes, and the evidence that they leave
    ├── RunningModels               running.py            each model's start and stop, also once it is unregistered
    ├── Opener                      opener.py             the models named at start, until they are open
    ├── Lookup                      lookup.py             the calls that wait for those
    ├── Rollouts                    rollouts/rollouts.py  each change of a model's default version
    ├── LibraryTemplates            process/library_templates.py   the processes that workers fork from
    ├── Evictor                     workers/evictor.py    which model makes room, when models load on demand
    ├── Governor                    workers/governor.py   the memory that all models share
    ├── BodyBudget                  calls/budget.py       the bytes of requests and replies that the front holds
    ├── LostSequences               calls/lost_sequences.py   the sequences whose state is gone
    ├── GpuBudget                   workers/gpu_budget.py each card's memory, and who holds it
    └── IncidentStore               incidents/store.py    what has gone wrong

Each owner alone writes its fields. Imports run down this tree, and a part reaches its owner through a small protocol.
Decisions that need no I/O are pure functions in `stoker.policy`.

Wanted state
------------

The registry says what should be served. A management call changes it, waits until a snapshot of it is on disk, and only
then returns. A version whose archive cannot be opened stays in the registry as failed, so it is neither forgotten nor
stood in for. Readiness (readiness.py) is computed from the registry each time that it is asked for.

Each pool has a wanted number of workers. Whatever happens (a load ends, a worker dies, the operator scales), the pool's
`reconcile` compares the workers that it has with that number and starts or drains some.

A worker's life
---------------

    LOADING → SERVING → OUTGOING → DRAINING → KILLED → GONE

workers/state.py has the table of moves, and says who asks for each. In workers/lifecycle.py, one task for each worker
follows it from its start to its end.

A call's life
-------------

1. `Engine.predict` finds the model, which wraps the call in a `Job` and gives it to its dispatcher.
2. The dispatcher queues the job, and hands it in a batch to a worker that has room.
3. The worker sends the batch to its process. Each result resolves a job's future, or adds a piece to its stream.
4. If the handler raises or the process dies, the failure handler records an incident. A job that had not started goes
   back to the queue. One that had started runs again only if the model is idempotent.

A job ends exactly once, whichever of these comes first: its reply, a failure, a deadline or its client leaving.
"""
