//! cuBLAS's product, by the algorithm that cublasLt ranks first.

use std::ffi::c_void;
use std::ptr;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
pub use cudarc::cublaslt::sys::cudaDataType_t as Type;
use cudarc::cublaslt::sys::{self, cublasComputeType_t::CUBLAS_COMPUTE_32F};
use tidegate::{DeviceAddress, RawStream};

/// What NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

/// `c = a · bᵀ` with all three stored by rows, `f32` sums, and a result of bf16. Nothing of it is ever freed.
pub struct Product {
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Product {
    /// The thread must have a context.
    pub fn new(operands: Type, [m, n, k]: [usize; 3]) -> Self {
        thread_local!(static HANDLE: sys::cublasLtHandle_t = lt::create_handle().unwrap());
        // cuBLAS stores by columns, so to it this is `cᵀ = b · aᵀ`.
        let layout = |kind, rows: usize, columns: usize| {
            lt::create_matrix_layout(kind, rows as u64, columns as u64, rows as i64).unwrap()
        };
        let layouts @ [b, a, c] = [layout(operands, k, n), layout(operands, k, m), layout(Type::CUDA_R_16BF, n, m)];
        let (handle, operation) =
            (HANDLE.with(|handle| *handle), lt::create_matmul_desc(CUBLAS_COMPUTE_32F, Type::CUDA_R_32F).unwrap());
        let (preference, transposes, bytes) = (lt::create_matmul_pref().unwrap(), 1i32, WORKSPACE_BYTES);
        // SAFETY: the handles are alive, and each attribute has its size.
        unsafe {
            lt::set_matmul_desc_attribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, ptr::from_ref(&transposes).cast(), 4)
                .unwrap();
            lt::set_matmul_pref_attribute(
                preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                ptr::from_ref(&bytes).cast(),
                8,
            )
            .unwrap();
            let algorithm = lt::get_matmul_algo_heuristic(handle, operation, b, a, c, c, preference).unwrap().algo;
            Self { handle, operation, layouts, algorithm }
        }
    }

    /// # Safety
    /// The addresses must be of `a`, `b`, `c` and a workspace, which the stream may use.
    pub unsafe fn queue(&self, stream: RawStream, addresses: [DeviceAddress; 4]) {
        let (&Self { handle, operation, layouts: [of_b, of_a, of_c], ref algorithm }, stream) =
            (self, stream.as_ptr().cast());
        let ([a, b, c, workspace], [one, zero]) =
            (addresses.map(|it| it.get() as *mut c_void), [&1f32, &0f32].map(|it| ptr::from_ref(it).cast()));
        // SAFETY: the contract is the same.
        unsafe {
            lt::matmul(
                handle,
                operation,
                one,
                zero,
                b,
                of_b,
                a,
                of_a,
                c,
                of_c,
                c,
                of_c,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream,
            )
        }
        .unwrap();
    }
}
