//! tidegate's errors, as Python's exceptions.

use std::fmt::Display;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tidegate::{Error, KernelReport};

pyo3::create_exception!(
    tidegate,
    KernelError,
    PyRuntimeError,
    "A bug inside a kernel. `bug` is its kind, such as 'Race' or 'Panic', and `file` and `line` are where it showed, if that is known."
);

/// Either kind, so that `?` takes both.
pub enum Failure {
    Rust(Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

/// A parameter, for messages.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub function: &'a str,
    pub parameter: &'a str,
}

impl Name<'_> {
    pub fn wrong_type(self, problem: impl Display) -> Failure {
        PyTypeError::new_err(format!("`{}` of `{}` {problem}", self.parameter, self.function)).into()
    }

    pub fn wrong_value(self, problem: impl Display) -> Failure {
        PyValueError::new_err(format!("`{}` of `{}` {problem}", self.parameter, self.function)).into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Rust(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Rust(Error::Fault { report: Some(report), .. }) => Python::attach(|py| kernel_error(py, &report)),
            Failure::Rust(error @ (Error::InvalidArgument { .. } | Error::LengthMismatch { .. })) => {
                PyValueError::new_err(error.to_string())
            }
            Failure::Rust(error @ Error::OutOfMemory { .. }) => PyMemoryError::new_err(error.to_string()),
            Failure::Rust(error) => PyRuntimeError::new_err(error.to_string()),
        }
    }
}

fn kernel_error(py: Python<'_>, report: &KernelReport) -> PyErr {
    let error = KernelError::new_err(report.to_string());
    let (value, at) = (error.value(py), report.threads.iter().rev().find_map(|thread| thread.at.as_ref()));
    let described = value
        .setattr("bug", format!("{:?}", report.bug))
        .and_then(|()| value.setattr("file", at.map(|at| &at.file)))
        .and_then(|()| value.setattr("line", at.map(|at| at.line)));
    described.err().unwrap_or(error)
}
