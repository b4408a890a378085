//! A kernel as Python has it, and the checks of each argument against its parameter.

use std::collections::BTreeMap;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;
use tidegate::__private::{DynamicArgument, DynamicKernel, Strided};
use tidegate::{Device, LaunchConfig};
use tidegate_device::__private::{ExportedKernel, FormName};

use crate::array::{Array, Dtype, Framework};
use crate::call::{self, Operand};
use crate::error::{Name, Result};
use crate::library::{Library, PerGpu};
use crate::number::{Bytes, Element, Number};

/// A `#[kernel]`. Call it as `kernel[grid, block](arguments)`, or `kernel[grid, block, shared_memory](arguments)`.
#[derive(Clone)]
#[pyclass(frozen, module = "tidegate")]
pub struct Kernel {
    #[pyo3(get)]
    pub name: String,
    /// Of a generic one, the arrays' types pick one.
    instances: Vec<&'static Instance>,
    is_cooperative: bool,
    cluster_blocks: u32,
    box_rows: BTreeMap<String, usize>,
    is_vouched_for: bool,
}

/// A kernel with the shape of its launch.
#[pyclass(frozen, module = "tidegate")]
pub struct Launch(Py<Kernel>, LaunchConfig);

struct Instance {
    library: &'static Library,
    exported: &'static ExportedKernel,
    parameters: Vec<Parameter>,
    bound: PerGpu<DynamicKernel>,
}

struct Parameter {
    name: &'static str,
    form: FormName,
    element: Element,
}

/// An argument, once it has been checked.
enum Checked {
    Value(Bytes),
    Read(Option<Strided>),
    Write(Option<Strided>),
}

#[pymethods]
impl Kernel {
    fn __getitem__(kernel: Py<Self>, shape: &Bound<'_, PyAny>) -> PyResult<Launch> {
        let Self { name, is_cooperative, cluster_blocks, .. } = kernel.get();
        let parts =
            shape.cast::<PyTuple>().map(PyTupleMethods::iter).into_iter().flatten().collect::<SmallVec<[_; 3]>>();
        let config = match &parts[..] {
            [grid, block, shared @ ..] if shared.len() < 2 => {
                let shared = shared.first().map_or(Ok(0), |bytes| bytes.extract());
                let shared = shared.map_err(|_| {
                    PyValueError::new_err(format!("shared memory is a number of bytes, not {:?}", parts[2]))
                })?;
                LaunchConfig::new(extents("grid", grid)?, extents("block", block)?).with_shared_memory(shared)
            }
            _ => {
                return Err(PyTypeError::new_err(format!(
                    "launch it as `{name}[grid, block](..)`, not with [{shape:?}]"
                )));
            }
        };
        let config = if *is_cooperative { config.cooperative() } else { config }.with_clusters(*cluster_blocks);
        Ok(Launch(kernel, config))
    }

    #[pyo3(signature = (*_arguments, **_named))]
    fn __call__(&self, _arguments: &Bound<'_, PyTuple>, _named: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        Err(PyTypeError::new_err(format!("give the launch its shape first, as in `{}[grid, block](..)`", self.name)))
    }

    /// The same kernel, launched in another way.
    #[pyo3(signature = (*, cooperative = None, cluster_blocks = None, box_rows = None, r#unsafe = None))]
    fn with_options(
        &self,
        cooperative: Option<bool>,
        cluster_blocks: Option<u32>,
        box_rows: Option<BTreeMap<String, usize>>,
        r#unsafe: Option<bool>,
    ) -> PyResult<Self> {
        let is_loaded = |name: &str| self.parameters().any(|it| it.name == name && it.is_matrix() && !it.is_written());
        if let Some(name) = box_rows.iter().flat_map(BTreeMap::keys).find(|name| !is_loaded(name)) {
            return Err(PyValueError::new_err(format!(
                "`{}` loads no tiles from a parameter called `{name}`",
                self.name
            )));
        }
        Ok(Self {
            is_cooperative: cooperative.unwrap_or(self.is_cooperative),
            cluster_blocks: cluster_blocks.unwrap_or(self.cluster_blocks),
            box_rows: box_rows.unwrap_or_else(|| self.box_rows.clone()),
            is_vouched_for: r#unsafe.unwrap_or(self.is_vouched_for),
            ..self.clone()
        })
    }

    /// The largest grid of a cooperative launch, on the GPU of this index or else on the simulated device.
    #[pyo3(signature = (block, shared_memory = 0, *, device = None))]
    fn max_resident_blocks(&self, block: &Bound<'_, PyAny>, shared_memory: usize, device: Option<u32>) -> Result<u32> {
        let (block, device) = (extents("block", block)?, device.map_or_else(call::simulated_device, call::gpu)?);
        let of = |instance: &Instance| {
            instance.with_bound(&device, |kernel| kernel.max_resident_blocks(block, shared_memory))
        };
        self.instances.iter().try_fold(u32::MAX, |least, instance| Ok(least.min(of(instance)?)))
    }

    /// Each parameter's name, its type in the schema of a PyTorch operator, and whether it is written.
    fn _schema(&self) -> PyResult<Vec<(&'static str, &'static str, bool)>> {
        let describe =
            |it: &Parameter| (it.name, if it.is_value() { it.element.schema() } else { "Tensor" }, it.is_written());
        let mut all = self.instances.iter().map(|instance| Vec::from_iter(instance.parameters.iter().map(describe)));
        let first = all.next().unwrap_or_default();
        let differ =
            || format!("the instances of `{}` take different kinds of value; use one of {}", self.name, self.entries());
        if all.all(|other| other == first) { Ok(first) } else { Err(PyTypeError::new_err(differ())) }
    }

    /// It differs for any two kernels that would do different things.
    fn _identity(&self) -> String {
        let Self { is_cooperative, cluster_blocks, box_rows, is_vouched_for, .. } = self;
        let description = self.instances[0].exported.describe();
        let source = (description.function, description.stamp, description.features);
        format!("{:?}", (source, self.entries(), is_cooperative, cluster_blocks, box_rows, is_vouched_for))
    }

    fn __repr__(&self) -> String {
        let generic = self.instances.len() > 1;
        let spell = |it: &Parameter| if generic { it.name.into() } else { format!("{}: {}", it.name, it.spelled()) };
        format!("<kernel {}({})>", self.name, Vec::from_iter(self.parameters().map(spell)).join(", "))
    }
}

impl Kernel {
    pub fn new(library: &'static Library, name: &str, mut exported: Vec<&'static ExportedKernel>) -> Self {
        exported.sort_by_key(|instance| instance.entry.get());
        let instance = |exported: &'static ExportedKernel| {
            let parameters = exported.describe().parameters.split(", ").zip(exported.parameters.get());
            let parameters = parameters
                .map(|(name, it)| Parameter {
                    name,
                    form: it.form,
                    element: Element::new(it.element.get(), it.layout.bytes),
                })
                .collect();
            &*Box::leak(Box::new(Instance { library, exported, parameters, bound: PerGpu::new() }))
        };
        let (instances, box_rows) = (exported.into_iter().map(instance).collect(), BTreeMap::new());
        Self { name: name.into(), instances, is_cooperative: false, cluster_blocks: 1, box_rows, is_vouched_for: false }
    }

    /// Each instance whose entry has another name than the kernel's, by itself.
    pub fn instances_by_entry(&self) -> Vec<Self> {
        let alone = |&it: &&'static Instance| Self {
            name: it.exported.entry.get().into(),
            instances: vec![it],
            ..self.clone()
        };
        self.instances
            .iter()
            .map(alone)
            .filter(|kernel| kernel.name != self.name && !kernel.name.contains('$'))
            .collect()
    }

    /// Those of the first instance. The others have the same names and forms.
    fn parameters(&self) -> impl ExactSizeIterator<Item = &'static Parameter> {
        self.instances[0].parameters.iter()
    }

    fn entries(&self) -> String {
        Vec::from_iter(self.instances.iter().map(|instance| instance.exported.entry.get())).join(", ")
    }

    fn name_of(&self, parameter: &Parameter) -> Name<'_> {
        Name { function: &self.name, parameter: parameter.name }
    }

    /// The arguments, in the order of the parameters.
    fn in_order<'py>(
        &self,
        given: &Bound<'py, PyTuple>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<SmallVec<[Bound<'py, PyAny>; 8]>> {
        let mut all: SmallVec<_> = given.iter().collect();
        for parameter in self.parameters().skip(given.len()) {
            let found = named.map_or(Ok(None), |named| named.get_item(parameter.name))?;
            all.push(found.ok_or_else(|| self.name_of(parameter).wrong_type("was given no argument"))?);
        }
        if given.len() + named.map_or(0, |named| named.len()) != self.parameters().len() {
            let names = named.map_or(String::new(), |named| format!(", and those called {}", named.keys()));
            return Err(PyTypeError::new_err(format!(
                "{} was given {} arguments{names}",
                self.__repr__(),
                given.len()
            ))
            .into());
        }
        Ok(all)
    }

    /// The one instance that takes these arrays, each of which is with its position.
    fn instance_for(&self, operands: &[Operand<'_, '_>]) -> Result<&'static Instance> {
        let refusal = |instance: &Instance| {
            let mut pairs = instance.parameters.iter().filter(|it| !it.is_value()).zip(operands);
            pairs.position(|(parameter, operand)| !parameter.takes(operand.array.dtype))
        };
        let mut suitable = self.instances.iter().filter(|instance| refusal(instance).is_none());
        match (suitable.next(), suitable.next()) {
            (Some(only), None) => Ok(only),
            (Some(_), Some(_)) => {
                let problem =
                    format!("several instances of `{}` take these arrays; call one of {}", self.name, self.entries());
                Err(PyTypeError::new_err(problem).into())
            }
            // Blame the argument that the most nearly suitable instances stop at.
            _ => {
                let position = self.instances.iter().filter_map(|instance| refusal(instance)).max().unwrap_or(0);
                let nearest = self.instances.iter().filter(|instance| refusal(instance) == Some(position));
                let wanted = nearest.filter_map(|it| it.parameters.iter().filter(|it| !it.is_value()).nth(position));
                let mut wanted = Vec::from_iter(wanted.map(Parameter::dtypes));
                wanted.dedup();
                let Operand { name, array, .. } = &operands[position];
                Err(name.wrong_type(format!("takes elements of {}, not {}", wanted.join(" or "), array.dtype_name())))
            }
        }
    }
}

#[pymethods]
impl Launch {
    #[pyo3(signature = (*given, **named))]
    fn __call__(&self, py: Python<'_>, given: &Bound<'_, PyTuple>, named: Option<&Bound<'_, PyDict>>) -> Result<()> {
        let (kernel, config) = (self.0.get(), self.1);
        if !(kernel.instances[0].exported.is_safe || kernel.is_vouched_for) {
            let problem = format!(
                "`{}` is an `unsafe fn`; if the launch keeps its contract, call `.with_options(unsafe=True)`",
                kernel.name
            );
            return Err(PyTypeError::new_err(problem).into());
        }
        let arguments = kernel.in_order(given, named)?;
        let mut operands = SmallVec::<[_; 6]>::new();
        for (parameter, argument) in kernel.parameters().zip(&arguments).filter(|(it, _)| !it.is_value()) {
            let name = kernel.name_of(parameter);
            parameter.check_passable(name)?;
            let (is_written, is_matrix) = (parameter.is_written(), parameter.is_matrix());
            operands.push(Operand { name, array: Array::of(name, argument, is_matrix)?, is_written, is_matrix });
        }
        let instance = kernel.instance_for(&operands)?;
        call::place_of(&kernel.name, &operands)?;

        let mut arrays = operands.iter().map(|operand| &operand.array);
        let check = |(parameter, argument): (&Parameter, &Bound<'_, PyAny>)| {
            let name = kernel.name_of(parameter);
            if parameter.is_value() {
                return parameter.value(name, argument).map(Checked::Value);
            }
            let array = arrays.next().expect("it has been read");
            let matrix = parameter.is_matrix().then(|| array.as_matrix(name)).transpose()?;
            let box_rows = kernel.box_rows.get(parameter.name).copied();
            let strided = matrix.map(|(shape, strides)| Strided { shape, strides, box_rows });
            Ok(if parameter.is_written() { Checked::Write(strided) } else { Checked::Read(strided) })
        };
        let checked = instance.parameters.iter().zip(&arguments).map(check).collect::<Result<SmallVec<[_; 8]>>>()?;

        call::run(py, &operands, |stream, buffers| {
            let mut buffers = buffers.iter_mut();
            let mut next = || buffers.next().expect("each array has one");
            let mut arguments = SmallVec::<[_; 8]>::new();
            for argument in &checked {
                arguments.push(match argument {
                    Checked::Value(bytes) => DynamicArgument::Value(bytes),
                    Checked::Read(strided) => DynamicArgument::Read(next().view(..)?, *strided),
                    Checked::Write(strided) => DynamicArgument::Write(next().view_mut(..)?, *strided),
                });
            }
            instance.with_bound(stream.device(), |kernel| kernel.launch(stream, config, &mut arguments))
        })
    }
}

impl Instance {
    fn with_bound<R>(&self, device: &Device, work: impl FnOnce(&DynamicKernel) -> tidegate::Result<R>) -> Result<R> {
        // SAFETY: one that is an `unsafe fn` is launched only for a caller who has vouched for that.
        let bind = || Ok(unsafe { DynamicKernel::bind(&self.library.module_on(device)?, self.exported) }?);
        Ok(match device.id().is_simulated() {
            true => work(&bind()?),
            false => work(self.bound.get_or_make(device.id().ordinal(), bind)?),
        }?)
    }
}

impl Parameter {
    fn is_value(&self) -> bool {
        matches!(self.form, FormName::Value | FormName::Bool)
    }

    fn is_written(&self) -> bool {
        matches!(self.form, FormName::Out | FormName::OutPtr | FormName::OutMap | FormName::OutPages)
    }

    fn is_matrix(&self) -> bool {
        matches!(self.form, FormName::InMap | FormName::OutMap | FormName::InPagedMap)
    }

    fn check_passable(&self, name: Name<'_>) -> Result<()> {
        match self.form {
            FormName::InPages | FormName::OutPages => {
                Err(name.wrong_type("takes tracked pages, which only Rust has; make it a slice"))
            }
            FormName::Unknown => Err(name.wrong_type(format!("is of the type `{}`, which is not `Pod`", self.element))),
            _ => Ok(()),
        }
    }

    fn value(&self, name: Name<'_>, argument: &Bound<'_, PyAny>) -> Result<Bytes> {
        let is_plain =
            argument.is_instance_of::<pyo3::types::PyFloat>() || argument.is_instance_of::<pyo3::types::PyInt>();
        // Reading one of those would wait for the GPU, or in a graph keep the value that it has now.
        match if is_plain { None } else { Framework::of(argument)? } {
            Some(Framework::PyTorch | Framework::CuPy) => {
                Err(name.wrong_type(format!("takes a value of `{}`, not an array", self.element)))
            }
            _ => self.element.value(name, argument),
        }
    }

    fn takes(&self, dtype: Dtype) -> bool {
        match (self.element.number, dtype.number) {
            (Some(Number::U8), Some(Number::Bool)) => !self.is_written(),
            (None, None) => dtype.is_record && dtype.bytes == self.element.bytes(),
            (wanted, found) => found == Some(wanted.unwrap_or(Number::U8)),
        }
    }

    /// Those that it takes, for people.
    fn dtypes(&self) -> String {
        let opaque = || format!("`{}`, as uint8 or a structured type of {} bytes", self.element, self.element.bytes());
        self.element.number.map_or_else(opaque, |number| number.names().1.into())
    }

    fn spelled(&self) -> String {
        let (access, element) = (if self.is_written() { "&mut " } else { "&" }, self.element);
        if self.is_value() { element.to_string() } else { format!("{access}[{element}]") }
    }
}

/// Takes a number, or up to three.
fn extents(what: &str, given: &Bound<'_, PyAny>) -> PyResult<[u32; 3]> {
    let mut extents = [1; 3];
    match given.extract().map(|x| vec![x]).or_else(|_| given.extract::<Vec<u32>>()).as_deref() {
        Ok(all @ ([_] | [_, _] | [_, _, _])) => extents[..all.len()].copy_from_slice(all),
        _ => {
            return Err(PyValueError::new_err(format!(
                "a {what} is one to three whole numbers below 2^32, not {given:?}"
            )));
        }
    }
    Ok(extents)
}
