//! Shares streams and memory with cust, in both directions. It needs a GPU.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use cust::context::CurrentContext;
use cust::memory::DevicePointer;
use cust::prelude::*;
use tidegate::DeviceAddress;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LEN: usize = 256;

/// `double(from, to)`, for one block.
const PTX: &str = "
    .version 7.1
    .target sm_75
    .address_size 64
    .entry double(.param .u64 from, .param .u64 to) {
        .reg .u32 %i, %x;
        .reg .u64 %from, %to;
        mov.u32 %i, %tid.x;
        ld.param.u64 %from, [from];
        ld.param.u64 %to, [to];
        mad.wide.u32 %from, %i, 4, %from;
        mad.wide.u32 %to, %i, 4, %to;
        ld.u32 %x, [%from];
        add.u32 %x, %x, %x;
        st.u32 [%to], %x;
        ret;
    }";

fn main() -> Result<()> {
    let device = tidegate::Device::from_env()?;
    println!("on {device}");
    // Both libraries use the card's primary context.
    cust::init(CudaFlags::empty())?;
    let _context = Context::new(Device::get_device(device.id().ordinal())?)?;
    let (module, their_stream) = (Module::from_ptx(PTX, &[])?, Arc::new(Stream::new(StreamFlags::NON_BLOCKING, None)?));
    let double = module.get_function("double")?;
    let (late, ours, adopted) = (device.stream()?, device.stream()?, device.adopt_cust_stream(their_stream.clone())?);

    // cust launches on our stream and on its own, with one buffer of ours and one that it has given us.
    let mut x = late.alloc::<u32>(LEN)?;
    let mut y = ours.adopt_cust_buffer(DeviceBuffer::from_slice(&[0u32; LEN])?)?;
    for (stream, value) in [(&ours, 3), (&adopted, 4)] {
        late.sleep(Duration::from_millis(50))?;
        late.fill(&mut x, value)?;
        stream.borrow_raw(|scope| -> Result<()> {
            let [x, y] = [scope.read(&x)?, scope.write(&mut y)?].map(|at| DevicePointer::<u32>::from_raw(at.get()));
            let stream = scope.cust_stream()?;
            // SAFETY: it has a thread for each element, is queued on the scope's stream, and writes only `y`.
            Ok(unsafe { launch!(double<<<1, LEN as u32, 0, stream>>>(x, y)) }?)
        })?;
        assert_eq!(device.stream()?.download(&y)?, [2 * value; LEN]);
    }
    println!("cust's launches wait for our work, and ours for them");

    // We launch on a buffer that cust only lends. Its stream then follows that work, although that was on another.
    let theirs = DeviceBuffer::from_slice(&[0u32; LEN])?;
    CurrentContext::synchronize()?;
    adopted.borrow_memory(|scope| {
        // SAFETY: the buffer is borrowed, and cust goes on to use it only after its own stream.
        let mut view = unsafe { scope.write::<u32>(DeviceAddress::new(theirs.as_device_ptr().as_raw()), LEN) }?;
        late.sleep(Duration::from_millis(50))?;
        late.write_sequence(&mut view, 0, 1)
    })?;
    their_stream.synchronize()?;
    assert!(theirs.as_host_vec()?.into_iter().eq(0..LEN as u32));
    println!("and cust sees what our kernel wrote in its buffer");

    drop((y, adopted));
    Ok(device.synchronize()?)
}
