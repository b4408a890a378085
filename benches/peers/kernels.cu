// The algorithms of ../rust_kernels in CUDA C. A slice is passed as its address and then its length.

#include <cuda_bf16.h>

constexpr int THREADS = 256, TILE = 32;

template <class Combine> __device__ __forceinline__ float reduce_warp(float value, Combine combine) {
  for (int bit = 16; bit > 0; bit /= 2) value = combine(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

template <class Combine> __device__ __forceinline__ float reduce_block(float *partial, float value, Combine combine) {
  value = reduce_warp(value, combine);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  float all = partial[0];
  for (int warp = 1; warp < THREADS / 32; warp++) all = combine(all, partial[warp]);
  return all;
}

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

extern "C" __global__ void vector_add(const float *__restrict__ a, size_t, const float *__restrict__ b, size_t,
                                      float *__restrict__ c, size_t len) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) c[i] = a[i] + b[i];
}

extern "C" __global__ __launch_bounds__(THREADS) void reduce(const float4 *__restrict__ x, size_t len, float *total) {
  __shared__ float partial[THREADS / 32];
  float sum = 0;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len / 4; i += gridDim.x * blockDim.x) {
    float4 four = x[i];
    sum += (four.x + four.y) + (four.z + four.w);
  }
  sum = reduce_block(partial, sum, Add());
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

extern "C" __global__ __launch_bounds__(TILE * TILE, 2) void tiled_product(const float *__restrict__ a, size_t,
                                                                           const float *__restrict__ b, size_t,
                                                                           float *__restrict__ c, size_t, size_t side) {
  __shared__ float tile_a[TILE][TILE], tile_b[TILE][TILE];
  int n = side, x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    tile_a[y][x] = a[row * n + start + x];
    tile_b[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum += tile_a[y][k] * tile_b[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

extern "C" __global__ __launch_bounds__(THREADS) void histogram(const uint4 *__restrict__ bytes, size_t len,
                                                                unsigned *counts, size_t) {
  __shared__ unsigned bins[256];
  bins[threadIdx.x] = 0;
  __syncthreads();
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < len / 16; i += gridDim.x * blockDim.x) {
    uint4 sixteen = bytes[i];
    unsigned words[] = {sixteen.x, sixteen.y, sixteen.z, sixteen.w};
    for (int k = 0; k < 16; k++) atomicAdd(&bins[words[k / 4] >> k % 4 * 8 & 255], 1);
  }
  __syncthreads();
  atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}

extern "C" __global__ __launch_bounds__(THREADS) void softmax(const float4 *__restrict__ x, size_t,
                                                              float4 *__restrict__ y, size_t, size_t width) {
  __shared__ float maxima[THREADS / 32], sums[THREADS / 32];
  int count = width / 4;
  x += (size_t)blockIdx.x * count;
  y += (size_t)blockIdx.x * count;
  float most = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < count; i += THREADS) {
    float4 v = x[i];
    most = fmaxf(fmaxf(fmaxf(fmaxf(most, v.x), v.y), v.z), v.w);
  }
  most = reduce_block(maxima, most, Max());
  for (int i = threadIdx.x; i < count; i += THREADS) {
    float4 v = x[i];
    sum = sum + __expf(v.x - most) + __expf(v.y - most) + __expf(v.z - most) + __expf(v.w - most);
  }
  float scale = 1 / reduce_block(sums, sum, Add());
  for (int i = threadIdx.x; i < count; i += THREADS) {
    float4 v = x[i];
    y[i] = make_float4(__expf(v.x - most) * scale, __expf(v.y - most) * scale, __expf(v.z - most) * scale,
                       __expf(v.w - most) * scale);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 4) void matrix_vector(const uint4 *__restrict__ matrix, size_t,
                                                                       const uint4 *__restrict__ x, size_t width,
                                                                       float *__restrict__ y, size_t) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, count = width / 8;
  const uint4 *weights = matrix + (size_t)row * count;
  float sum = 0;
  for (int i = lane; i < count; i += 32) {
    uint4 w = weights[i], v = x[i];
    for (int k = 0; k < 8; k++) {
      sum += __bfloat162float(((const __nv_bfloat16 *)&w)[k]) * __bfloat162float(((const __nv_bfloat16 *)&v)[k]);
    }
  }
  sum = reduce_warp(sum, Add());
  if (lane == 0) y[row] = sum;
}
