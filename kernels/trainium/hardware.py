"""The sizes and rates of one physical NeuronCore of Trainium2, and the cost of its instructions.

The choice of layout and the emulator's estimates both rest on these figures. They come from AWS's
architecture guides and from published measurements; none was measured or fitted by this project.
"""

PARTITIONS = 128
SBUF_BYTES = 212_464  # What a kernel may use of each partition's 224 KiB.
PSUM_BANKS = 8
SAFE_PSUM_BANKS = 7  # What is left with TORCH_NEURONX_ENABLE_HOST_CC=1.
BANK_BYTES = 2048
BANK_COLUMNS = BANK_BYTES // 4
COLUMN_TILES = 4  # Strips of 32 columns of the Tensor engine, which can work side by side.
PHYSICAL_CORES = 2  # In a logical core, at most.
HBM_BYTES = 24 * 2**30  # Shared by the two.
CORES_PER_CHIP = 8  # Physical ones.

# Run-time offsets are 32 bits wide, and larger tensors have been addressed wrongly with no error.
MAX_TENSOR_BYTES = 2**32 - 1
MAX_TORCH_INDEX = 2**24  # TorchNeuron's indexing is reported to pass indices through float32.

LAUNCH_SECONDS = 185e-6  # The middle of the range reported for a launch and a wait, 0.12-0.25 ms.
QUEUED_SECONDS = 36e-6  # The part of that which it takes to issue a launch.
LOOP_SECONDS = 7e-6  # The fence at each trip of a device loop, and on entering one.
UNROLL = 8  # AWS reports little gain from doing more in a trip.
HOST_BYTES_PER_SECOND = 16e6 / 1.3e-3
WORTH_SHARING_SECONDS = 0.6e-3  # With less work, four logical cores are reported slower than one.

_CLOCK_HZ = {"tensor": 2.4e9, "vector": 0.96e9, "scalar": 1.2e9, "gpsimd": 1.2e9}
_MIN_CYCLES = 64
_DEPENDENT_CYCLES = 100
_DMA_BYTES_PER_SECOND = 368e9
_PARTITIONS_PER_DMA_ENGINE = 8
_DIRECT_DMA_SECONDS = 0.6e-6
_INDIRECT_DMA_SECONDS = 7e-6
_DMA_LATENCY_SECONDS = 1.3e-6
_PACKET_OVERHEAD_BYTES = 256  # Below this size a packet is bound by its overhead.

# For a small tile to pass between the two cores, by the engine that sends it.
EXCHANGE_SECONDS = {"dma": 2.4e-6, "gpsimd": 0.9e-6}
GPSIMD_SENT_ELEMENTS = 256  # The most that the quicker engine sends from a partition.


def engine_seconds(engine: str, cycles: int) -> float:
    """One instruction. Using fewer partitions saves nothing."""
    return max(cycles, _MIN_CYCLES) / _CLOCK_HZ[engine]


def matmul_seconds(stationary_columns: int, moving_columns: int, itemsize: int) -> float:
    """One matmul. Its stationary tile loads during the last one, so the slower sets the pace."""
    load, stream = (8, 4) if itemsize == 4 else (1, 1)  # Cycles for each column.
    cycles = max(load * stationary_columns, stream * max(moving_columns, _MIN_CYCLES))
    return engine_seconds("tensor", cycles)


def dma_seconds(
    nbytes: int, partitions: int = PARTITIONS, indirect: bool = False, packets: int = PARTITIONS
) -> float:
    """One transfer, in `packets` contiguous pieces.

    Each DMA engine serves its own partitions, so few get a share of the rate.
    """
    engines = -(-partitions // _PARTITIONS_PER_DMA_ENGINE)
    rate = _DMA_BYTES_PER_SECOND * engines * _PARTITIONS_PER_DMA_ENGINE / PARTITIONS
    least = _INDIRECT_DMA_SECONDS if indirect else _DIRECT_DMA_SECONDS
    return max((nbytes + packets * _PACKET_OVERHEAD_BYTES) / rate, least)


def latency_seconds(engine: str) -> float:
    """From the end of an instruction until another can use its result."""
    return _DMA_LATENCY_SECONDS if engine == "dma" else _DEPENDENT_CYCLES / _CLOCK_HZ[engine]


def torch_seconds(nbytes: int) -> float:
    """An operation of torch that reads and writes so much. In eager mode it is a queued launch."""
    return QUEUED_SECONDS + nbytes / (_DMA_BYTES_PER_SECOND * PHYSICAL_CORES)


def upload_seconds(nbytes: int) -> float:
    return QUEUED_SECONDS + nbytes / HOST_BYTES_PER_SECOND


def read_seconds(nbytes: int) -> float:
    """The host waits for the queue, and then copies."""
    return LAUNCH_SECONDS - QUEUED_SECONDS + nbytes / HOST_BYTES_PER_SECOND
