"""A strict NumPy model of a logical NeuronCore of Trainium2, for a subset of NKI.

As with the real SDK, a kernel is first traced, once for each physical core, and then run. Breaking
a rule of the chip raises `RuleError`, also where the chip would return garbage without a word.
Passing here is good evidence that a kernel is right. It is no proof that it compiles.

It models `nki.jit` and `nki.simulate`; from `nki.language`, allocation, loops and operators; and
from `nki.isa`, DMA, matmuls and transposes, element-wise instructions and reductions, and exchanges
between cores. Any other name raises `AttributeError`, and an option that is not modelled
`NotImplementedError`. AWS's tutorial kernels for addition, transposition and matrix multiplication,
from SDK 2.32, run unchanged. The rules cover:

- which memory each engine can reach, and the shapes, types and alignment of its tiles;
- the capacity of SBUF and PSUM, from the tiles that are live at once;
- reads of memory that was never written, writes that overlap themselves, and outputs with gaps;
- accumulation groups in PSUM;
- device scalars, device loops, and run-time indices out of range;
- a tile made in a device loop and first written in part, on which `neuronx-cc` is reported to fail;
- two cores that write one element, touch each other's with no barrier, or run different loops.

It loads its own copy of sparsekit's kernels, so it can share a process with the real SDK, and keeps
about 250 MB of their latest traces. Your own kernel runs on one physical core, unless you call
`kernel[2]` or set `NEURON_LOGICAL_NC_CONFIG`.
"""

from ._errors import RuleError
from ._importing import installed
from ._profiling import HostCall, Launch, Profile, Usage, profile

__all__ = ["HostCall", "Launch", "Profile", "RuleError", "Usage", "installed", "profile"]
