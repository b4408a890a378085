//! cuSPARSE's product of a sparse matrix and a dense one, as a peer of `copy_u_sum`.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cusparse::sys::cudaDataType_t::CUDA_R_32F;
use cudarc::cusparse::sys::cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO;
use cudarc::cusparse::sys::cusparseIndexType_t::CUSPARSE_INDEX_32I;
use cudarc::cusparse::sys::cusparseOperation_t::CUSPARSE_OPERATION_NON_TRANSPOSE as AS_IS;
use cudarc::cusparse::sys::cusparseOrder_t::CUSPARSE_ORDER_ROW;
use cudarc::cusparse::sys::{self, cusparseSpMMAlg_t as Algorithm, cusparseStatus_t as Status};
use tidegate::{Buffer, CsrGraph, DeviceAddress, Error, Result, Stream};

/// Each that it has for this format.
pub const ALGORITHMS: [Algorithm; 3] =
    [Algorithm::CUSPARSE_SPMM_CSR_ALG1, Algorithm::CUSPARSE_SPMM_CSR_ALG2, Algorithm::CUSPARSE_SPMM_CSR_ALG3];

/// A graph, as a matrix of ones.
#[derive(Debug)]
pub struct Matrix {
    offsets: Buffer<u32>,
    columns: Buffer<u32>,
    ones: Buffer<f32>,
}

fn check(status: Status) {
    assert_eq!(status, Status::CUSPARSE_STATUS_SUCCESS);
}

fn pointer(address: DeviceAddress) -> *mut c_void {
    std::ptr::without_provenance_mut(address.get() as usize)
}

impl Matrix {
    /// Row `v` has a one for each edge into `v`. cuSPARSE wants a row's columns in order.
    pub fn upload(stream: &Stream, graph: &CsrGraph) -> Result<Self> {
        let (mut offsets, mut columns) = (vec![0], Vec::new());
        for row in (0..).map_while(|node| graph.in_neighbours(node)) {
            let start = columns.len();
            columns.extend(row);
            columns[start..].sort_unstable();
            offsets.push(columns.len() as u32);
        }
        let ones = stream.upload(&vec![1.0; columns.len()])?;
        Ok(Self { offsets: stream.upload(&offsets)?, columns: stream.upload(&columns)?, ones })
    }

    /// Prepares the product, with the workspace and the analysis that cuSPARSE asks for, and returns what queues it. Its
    /// descriptors are small, and are never destroyed.
    pub fn product<'a>(
        &'a self,
        stream: &'a Stream,
        features: &'a Buffer<f32>,
        sums: &'a mut Buffer<f32>,
        algorithm: Algorithm,
    ) -> Result<impl FnMut() -> Result<()>> {
        let (nodes, edges) = (self.offsets.len() as i64 - 1, self.columns.len() as i64);
        let (width, alpha, beta) = (features.len() as i64 / nodes, &1.0f32 as *const f32, &0.0f32 as *const f32);
        let (mut handle, mut sparse, mut dense, mut bytes) = (null_mut(), null_mut(), [null_mut(); 2], 0);
        let [offsets, columns, ones] =
            [self.offsets.address(), self.columns.address(), self.ones.address()].map(pointer);
        super::enter_context(stream.device());
        // SAFETY: the buffers outlive the result, and nothing is queued.
        unsafe {
            check(sys::cusparseCreate(&mut handle));
            let index = CUSPARSE_INDEX_32I;
            check(sys::cusparseCreateCsr(
                &mut sparse,
                nodes,
                nodes,
                edges,
                offsets,
                columns,
                ones,
                index,
                index,
                CUSPARSE_INDEX_BASE_ZERO,
                CUDA_R_32F,
            ));
            for (matrix, values) in dense.iter_mut().zip([features.address(), sums.address()]) {
                check(sys::cusparseCreateDnMat(
                    matrix,
                    nodes,
                    width,
                    width,
                    pointer(values),
                    CUDA_R_32F,
                    CUSPARSE_ORDER_ROW,
                ));
            }
            let [x, y] = dense;
            check(sys::cusparseSpMM_bufferSize(
                handle,
                AS_IS,
                AS_IS,
                alpha.cast(),
                sparse,
                x,
                beta.cast(),
                y,
                CUDA_R_32F,
                algorithm,
                &mut bytes,
            ));
        }

        let ([x, y], mut workspace, mut is_analysed) = (dense, stream.alloc::<u8>(bytes)?, false);
        Ok(move || {
            stream.borrow_raw(|scope| {
                _ = (
                    scope.read(&self.offsets)?,
                    scope.read(&self.columns)?,
                    scope.read(&self.ones)?,
                    scope.read(features)?,
                );
                let (_, workspace) = (scope.write(sums)?, pointer(scope.write(&mut workspace)?));
                let (alpha, beta, kind) = (alpha.cast(), beta.cast(), CUDA_R_32F);
                // SAFETY: all that the descriptors name has been borrowed on this stream.
                unsafe {
                    check(sys::cusparseSetStream(handle, scope.stream().as_ptr().cast()));
                    if !std::mem::replace(&mut is_analysed, true) {
                        check(sys::cusparseSpMM_preprocess(
                            handle, AS_IS, AS_IS, alpha, sparse, x, beta, y, kind, algorithm, workspace,
                        ));
                    }
                    check(sys::cusparseSpMM(
                        handle, AS_IS, AS_IS, alpha, sparse, x, beta, y, kind, algorithm, workspace,
                    ));
                }
                Ok::<_, Error>(())
            })
        })
    }
}
