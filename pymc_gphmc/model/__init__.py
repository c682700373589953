"""Translate a PyMC model into arrays and callables, split at its simulator.

Read `factorisation` first: the rest of the package sees a model through it. Then read `partition`,
which finds the simulator in the model's graph, and `subgraph`, which runs it.

- A *position* is a flat vector of the model's D parameters, on PyMC's unconstrained scale.
- An *opaque* Op runs outside code, such as a blackbox or an ODE solver.
- The *cut* is the pair of boundaries around the expensive part of the graph: the simulator's d
  inputs and its m outputs. A *result* is one of the arrays that hold those outputs.
- A *factor* is one additive term of the log density. `before` sums the factors that need no call,
  and `after` sums those that read the outputs.
- The *quantities* are the variables that a trace holds: free variables and Deterministics.
- *Replicates* are new data, drawn from the model at given parameters.
- An *invocation* is one use of a blackbox within a call, and a *site* records which of the call's
  outputs that invocation fills.
- A *dry run* evaluates the simulator's graph with stand-ins for the blackboxes, for no call.
- A *scenario* is a model under the new conditions of a forecast.
"""
