//! Kernels whose signatures are known only at run time, since they come from a kernel crate's shared library.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use spin::mutex::SpinMutex;
use tidegate_device::__private::{ExportedKernel, ExportedParameter, FormName, Geometry, Layout, RawMap};
use tidegate_device::tile::Element;
use tidegate_device::{bf16, f8e4m3};

use super::launch::Kernel;
use super::module::Module;
use super::parameter::Pointers;
use super::parameter::sealed::{Passed, Passes};
use super::tensor_map::{InMap, InPagedMap, OutMap, PagedMatrix};
use crate::buffer::{Matrix, MatrixMut, Operand, Region, View, ViewMut};
use crate::driver::{Code, Hold, Launch, LaunchConfig, Locate, SimKernel, SimLaunch, SimOperand, SimParameter};
use crate::error::{Error, Result};
use crate::graph::{Route, Visibility};
use crate::id::DeviceAddress;
use crate::stream::{Stream, capturing};

/// A kernel of a library, bound in a module of the same crate.
pub struct DynamicKernel {
    kernel: Kernel<()>,
    exported: &'static ExportedKernel,
    sim_kernel: Arc<SimKernel>,
}

/// What is passed for one parameter of a [`DynamicKernel`].
#[derive(Debug)]
pub enum DynamicArgument<'a> {
    /// The bytes of a value.
    Value(&'a [u8]),
    /// Those of elements that are read, and how they lie if the parameter is a tensor map.
    Read(View<'a, u8>, Option<Strided>),
    /// The same, for elements that may be written.
    Write(ViewMut<'a, u8>, Option<Strided>),
}

/// The layout of a [`Matrix`]. For a `PagedMap`, the first dimension counts the pages.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "`Matrix` explains each")]
pub struct Strided {
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub box_rows: Option<usize>,
}

/// The raw value of a parameter's form.
#[derive(Clone)]
enum Raw {
    Value(smallvec::SmallVec<[u8; 16]>),
    /// An address and a length.
    Elements([u64; 2]),
    Map(Box<RawMap>),
}

impl DynamicKernel {
    /// It fails as [`Module::get`] does.
    ///
    /// # Safety
    /// If the kernel is an `unsafe fn`, as for [`Module::get_unchecked`].
    pub unsafe fn bind(module: &Module, exported: &'static ExportedKernel) -> Result<Self> {
        let (description, parameters) = (exported.describe(), exported.parameters.get());
        let layouts = Vec::from_iter(parameters.iter().map(|parameter| parameter.layout));
        let function = module.function(module.entry_of(&description, &layouts)?)?;
        let element_bytes = |it: &ExportedParameter| if is_value(it) { 0 } else { it.layout.bytes };
        let sim_parameters =
            parameters.iter().map(|it| SimParameter { element_bytes: element_bytes(it), ..<u8>::SIMULATED });
        let (mut kernel, code) =
            (Kernel::new(module.clone(), function), if exported.is_safe { Code::Safe } else { Code::Unsafe });
        let sim_kernel = module.complete(&mut kernel, &description, &layouts, sim_parameters, code)?;
        Ok(Self { kernel, exported, sim_kernel })
    }

    /// As [`Kernel::max_resident_blocks`].
    pub fn max_resident_blocks(&self, block: [u32; 3], shared_memory: usize) -> Result<u32> {
        self.kernel.max_resident_blocks(block, shared_memory)
    }

    /// As [`Stream::launch`], but only another library can capture it. An error about an argument names its parameter.
    pub fn launch(&self, stream: &Stream, config: LaunchConfig, arguments: &mut [DynamicArgument<'_>]) -> Result<()> {
        let (config, parameters) = (self.kernel.checked(stream, config)?, self.exported.parameters.get());
        capturing::refuse("a launch of a library's kernel")?;
        assert_eq!(arguments.len(), parameters.len(), "there is an argument for each parameter");
        let raw_of = |(position, (parameter, argument)): (usize, _)| {
            Raw::of(stream, parameter, argument).map_err(|error| {
                let name = self.sim_kernel.parameters[position].name.unwrap_or_default();
                Error::invalid(format!("`{name}` of `{}`: {error}", self.kernel.name()))
            })
        };
        let mut raw = parameters.iter().zip(&mut *arguments).enumerate().map(raw_of).collect::<Result<Vec<_>>>()?;
        let operands = Vec::from_iter(arguments.iter().filter_map(DynamicArgument::operand));
        let (context, operands) = (stream.device().context(), &operands[..]);
        let route = Route::of(stream, &operands, Visibility::Clear, |it| context.check_same(it.region.place.device))?;
        if config.grid().contains(&0) {
            return Ok(());
        }

        if self.kernel.module.has_wgmma() {
            raw.iter_mut()
                .try_for_each(|raw| raw.encode_map(&|geometry| context.driver().encode_tensor_map(geometry)))?;
        }
        let mut pointers = Pointers::new();
        raw.iter().zip(parameters).for_each(|(raw, parameter)| raw.point_at(parameter.form, &mut pointers));
        let simulated = |locate| Some(self.simulate(&raw, arguments, locate));
        let function = &self.kernel.function;
        let launch = Launch { function, config, overlaps: false, parameters: &pointers, simulated: &simulated };
        // SAFETY: whoever bound the kernel vouched for it, and each argument has been seen to suit its parameter.
        unsafe {
            match route.is_foreign() {
                true => route.launch_foreign(operands, &launch, self.kernel.module.clone()),
                false => route.launch(&operands, &launch),
            }
        }
    }

    fn simulate(&self, raw: &[Raw], arguments: &[DynamicArgument<'_>], locate: Locate) -> SimLaunch {
        let describe = |(position, argument): (usize, &DynamicArgument<'_>)| {
            let Operand { region, access } = argument.operand()?;
            Some(SimOperand { extent: region.extent, access, position, cache: None, members: None })
        };
        let located = |address| locate(DeviceAddress::new(address)).as_ptr::<u8>().expose_provenance() as u64;
        let (raw, exported) = (Vec::from_iter(raw.iter().map(|raw| raw.map_addresses(&located))), self.exported);
        SimLaunch {
            hold: Hold::None,
            operands: arguments.iter().enumerate().filter_map(describe).collect(),
            sim_kernel: self.sim_kernel.clone(),
            // SAFETY: the arguments are valid and located, and the launch's while it runs.
            code: Arc::new(SpinMutex::new(move |launch: &tidegate_device::__private::Launch<'_>| unsafe {
                exported.run(launch, &Vec::from_iter(raw.iter().map(Raw::as_ptr)))
            })),
        }
    }
}

fn is_value(parameter: &ExportedParameter) -> bool {
    matches!(parameter.form, FormName::Value | FormName::Bool)
}

impl DynamicArgument<'_> {
    fn operand(&self) -> Option<Operand<'_>> {
        match self {
            Self::Value(_) => None,
            Self::Read(bytes, _) => Some(Region::of(bytes).read()),
            Self::Write(bytes, _) => Some(Region::of(bytes).write()),
        }
    }
}

impl Raw {
    fn of(stream: &Stream, parameter: &ExportedParameter, argument: &mut DynamicArgument<'_>) -> Result<Self> {
        use DynamicArgument::{Read, Value, Write};
        use FormName::*;
        let Layout { bytes, alignment, .. } = parameter.layout;
        let (start, len) = match (parameter.form, &*argument) {
            (FormName::Value, Value(value)) if value.len() == bytes => return Ok(Self::Value((*value).into())),
            (Bool, Value(value @ [0 | 1])) => return Ok(Self::Value((*value).into())),
            (In | InPtr, Read(view, None)) => (view.address(), view.len()),
            (Out | OutPtr, Write(view, None)) => (view.address(), view.len()),
            (InMap | InPagedMap, Read(_, Some(_))) | (OutMap, Write(_, Some(_))) => {
                let map = match bytes {
                    1 => map_of::<f8e4m3>(stream, parameter.form, argument),
                    2 => map_of::<bf16>(stream, parameter.form, argument),
                    _ => map_of::<f32>(stream, parameter.form, argument),
                };
                return map.map(|map| Self::Map(Box::new(map)));
            }
            _ => return Err(Error::invalid("the argument is of another kind")),
        };
        if !len.is_multiple_of(bytes) {
            return Err(Error::invalid(format!("{len} bytes are not a whole number of elements of {bytes}")));
        } else if !start.get().is_multiple_of(alignment as u64) {
            return Err(Error::invalid(format!(
                "it begins at {start}, and its elements are aligned to {alignment} bytes"
            )));
        }
        let mut raw = [start.get(), len.checked_div(bytes).unwrap_or(0) as u64];
        // SAFETY: that is the raw value of each of those forms.
        match unsafe { (parameter.make_valid)((&raw mut raw).cast()) } {
            true => Ok(Self::Elements(raw)),
            false => Err(Error::invalid("it is a reference to one element, and the argument is empty")),
        }
    }

    fn as_ptr(&self) -> *const c_void {
        match self {
            Self::Value(bytes) => bytes.as_ptr().cast(),
            Self::Elements(raw) => ptr::from_ref(raw).cast(),
            Self::Map(map) => ptr::from_ref(&**map).cast(),
        }
    }

    fn point_at(&self, form: FormName, pointers: &mut Pointers) {
        match self {
            Self::Value(bytes) => pointers.extend((!bytes.is_empty()).then(|| self.as_ptr())),
            Self::Elements(_) if matches!(form, FormName::InPtr | FormName::OutPtr) => pointers.push(self.as_ptr()),
            Self::Elements(raw) => super::In::<u8>::point_at(raw, pointers),
            Self::Map(map) => InMap::<f32>::point_at(map, pointers),
        }
    }

    fn map_addresses(&self, map: &dyn Fn(u64) -> u64) -> Self {
        match self {
            Self::Value(_) => self.clone(),
            Self::Elements(raw) => Self::Elements(super::In::<u8>::map_addresses(*raw, map)),
            Self::Map(raw) => Self::Map(Box::new(InMap::<f32>::map_addresses(**raw, map))),
        }
    }

    fn encode_map(&mut self, encode: &dyn Fn(&Geometry) -> Result<[u64; 16]>) -> Result<()> {
        if let Self::Map(map) = self { InMap::<f32>::encode_maps(map, encode) } else { Ok(()) }
    }
}

/// A tensor map depends only on the size of `T`.
fn map_of<T: Element>(stream: &Stream, form: FormName, argument: &mut DynamicArgument<'_>) -> Result<RawMap> {
    match argument {
        DynamicArgument::Read(bytes, Some(Strided { shape, strides, box_rows })) => {
            let elements = bytes.cast::<T>()?;
            let matrix = Matrix::strided(&elements, *shape, *strides)?;
            if form == FormName::InMap {
                return Passes::<InMap<T>>::raw(
                    &box_rows.map_or(Ok(matrix), |rows| matrix.with_box_rows(rows))?,
                    stream,
                );
            }
            let pages = PagedMatrix::of_batch(matrix)?;
            Passes::<InPagedMap<T>>::raw(&box_rows.map_or(Ok(pages), |rows| pages.with_box_rows(rows))?, stream)
        }
        DynamicArgument::Write(bytes, Some(Strided { shape, strides, .. })) => Passes::<OutMap<T>>::raw(
            &MatrixMut::strided(&mut bytes.view_mut(..)?.cast::<T>()?, *shape, *strides)?,
            stream,
        ),
        _ => unreachable!("it has been seen to be a matrix"),
    }
}

impl fmt::Debug for DynamicKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernel.fmt(f)
    }
}
