"""The sizes and rates of one physical NeuronCore of Trainium2, and the cost of its instructions.

The choice of layout and the emulator's estimates both rest on these figures. They come from AWS's
architecture guides and from published measurements; none was measured or fitted by this project.
"""

PARTITIONS = 128
SBUF_BYTES = 212_464  # What a kernel may use of each partition's 224 KiB.
PSUM_BANKS = 8
BANK_BYTES = 2048
BANK_COLUMNS = BANK_BYTES // 4
PHYSICAL_CORES = 2  # In a logical core, at most.
HBM_BYTES = 24 * 2**30  # Shared by the two.
CORES_PER_CHIP = 8  # Physical ones.

# Run-time offsets are 32 bits wide, and larger tensors have been addressed wrongly with no error.
MAX_TENSOR_BYTES = 2**32 - 1
MAX_TORCH_INDEX = 2**24  # TorchNeuron's indexing is reported to pass indices through float32.

LAUNCH_SECONDS = 185e-6  # The middle of the range reported for a launch and a wait, 0.12-0.25 ms.
HOST_BYTES_PER_SECOND = 16e6 / 1.3e-3
WORTH_SHARING_SECONDS = 0.6e-3  # With less work, four logical cores are reported slower than one.

_CLOCK_HZ = {"tensor": 2.4e9, "vector": 0.96e9, "scalar": 1.2e9, "gpsimd": 1.2e9}
_MIN_CYCLES = 64
_DMA_BYTES_PER_SECOND = 368e9
_PARTITIONS_PER_DMA_ENGINE = 8
_DIRECT_DMA_SECONDS = 0.6e-6
_INDIRECT_DMA_SECONDS = 7e-6


def engine_seconds(engine: str, cycles: int) -> float:
    """One instruction. Using fewer partitions saves nothing."""
    return max(cycles, _MIN_CYCLES) / _CLOCK_HZ[engine]


def matmul_seconds(stationary_columns: int, moving_columns: int, itemsize: int) -> float:
    """One matmul. Its stationary tile loads during the last one, so the slower sets the pace."""
    load, stream = (8, 4) if itemsize == 4 else (1, 1)  # Cycles for each column.
    cycles = max(load * stationary_columns, stream * max(moving_columns, _MIN_CYCLES))
    return engine_seconds("tensor", cycles)


def dma_seconds(nbytes: int, partitions: int = PARTITIONS, indirect: bool = False) -> float:
    """One transfer. Each DMA engine serves its own partitions, so few get a share of the rate."""
    engines = -(-partitions // _PARTITIONS_PER_DMA_ENGINE)
    rate = _DMA_BYTES_PER_SECOND * engines * _PARTITIONS_PER_DMA_ENGINE / PARTITIONS
    return max(nbytes / rate, _INDIRECT_DMA_SECONDS if indirect else _DIRECT_DMA_SECONDS)
