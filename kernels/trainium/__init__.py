"""AWS Trainium: NKI kernels, the host code that feeds them, and a NumPy model of the chip.

Each instruction and launch was checked against AWS's documentation and sources, which leave the
assumptions below open. After each come the checks of `sparsekit doctor` that would show it false.

- A handle from `wrap_nki` takes its number of physical cores in brackets, as in TorchNeuron's own
  code, and its results stay on the operands' core: all checks.
- A batched gather takes repeated rows, rows of 2 bytes, and an operand with fewer rows than the
  batch: CSR products.
- A transfer with a run-time offset can convert between bfloat16 and float32: bfloat16 products.
- One physical core may store nothing into an output, or do nothing at all: vector steps.
- `core_barrier` shows each core the other's writes, and it and `sendrecv` work in device loops:
  CSR products, vector steps, solves.
- A DMA keeps the sign of a zero, and a predicate can be a float32 tile viewed as integers:
  products in chosen layouts.
- Device loops nest up to four deep, an inner one can use the outer one's counter, and its bound can
  be computed there (NKI 0.4 to 0.6 list a fault here): steps of CG and GMRES, attention, solves.
- Matmuls into parts of one PSUM bank leave its other parts as they were, and each column tile can
  keep a sum open there: sampled product, attention, vector steps of CG.
- The GpSimd engine's `rsqrt` is good to float32's precision for any normal number: first steps of
  GMRES and MINRES.
- The Scalar engine's `exp` is good to float32's precision or nearly, and gives 0 for very low
  scores: attention.
"""
