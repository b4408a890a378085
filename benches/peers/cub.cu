// The toolkit's CUB, as a library that the `arrays` benchmark of tidegate-ops loads.

#include <cub/cub.cuh>

// As `Work` in that benchmark.
enum Work { REDUCE, SCAN, SELECT, FLOAT_SCAN, SORT_KEYS, SORT_PAIRS };

struct IsLow {
  __device__ bool operator()(unsigned item) const { return item < 1u << 31; }
};

// With no scratch, it only sets `bytes`. A sort is of `in` and `values`, and may use `out` and `spare`, which is CUB's quickest way.
extern "C" cudaError_t queue(Work work, void *scratch, size_t &bytes, unsigned *in, unsigned *out, unsigned *values,
                             unsigned *spare, unsigned long long *count, int len, cudaStream_t stream) {
  cub::DoubleBuffer<unsigned> both_keys(in, out), both_values(values, spare);
  switch (work) {
    case REDUCE:
      return cub::DeviceReduce::Sum(scratch, bytes, in, out, len, stream);
    case SCAN:
      return cub::DeviceScan::InclusiveSum(scratch, bytes, in, out, len, stream);
    case SELECT:
      return cub::DeviceSelect::If(scratch, bytes, in, out, count, len, IsLow{}, stream);
    case FLOAT_SCAN:
      return cub::DeviceScan::InclusiveSum(scratch, bytes, (float *)in, (float *)out, len, stream);
    case SORT_KEYS:
      return cub::DeviceRadixSort::SortKeys(scratch, bytes, both_keys, len, 0, 32, stream);
    case SORT_PAIRS:
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, both_keys, both_values, len, 0, 32, stream);
  }
  return cudaErrorInvalidValue;
}
