//! A second process for a test of links. It is the same test again, in another role.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, ExitStatus};
use std::{env, fs, thread};

use tidegate::{Buffer, Device, Error, Refused, Result};

use crate::ends::End;
use crate::support::{on_device, on_device_in_child, with_deadline};

const PEER_VARIABLE: &str = "TIDEGATE_TEST_PEER";

/// The harness prints to the same socket, and never this.
const CUE: u8 = 1;

/// The other process, as either sees it.
pub struct Other {
    pub test: String,
    /// For the link. It is the peer's standard input.
    socket: Option<UnixStream>,
    /// For ordering the two. It is the peer's standard output.
    cues: UnixStream,
    /// The peer, which is killed if it is still running when this is dropped.
    child: Option<Child>,
}

/// Runs `ours` on the chosen device, beside a peer that runs `theirs` and exits.
pub fn with_peer(
    theirs: impl FnOnce(Other) -> Result<()> + Send + 'static,
    ours: impl FnOnce(Device, Other) -> Result<()> + Send + 'static,
) {
    let test = run_if_peer(theirs);
    on_device(|device| ours(device, Other::start(test)));
}

/// As `with_peer`, for a test that limits or measures its own process.
pub fn with_peer_in_child(
    theirs: impl FnOnce(Other) -> Result<()> + Send + 'static,
    ours: impl FnOnce(Device, Other) -> Result<()> + Send + 'static,
) {
    let test = run_if_peer(theirs);
    on_device_in_child(|device| ours(device, Other::start(test)));
}

/// In a peer, this runs `theirs` and exits. Otherwise it returns the test's name.
fn run_if_peer(theirs: impl FnOnce(Other) -> Result<()> + Send + 'static) -> String {
    let test = thread::current().name().unwrap().to_owned();
    if env::var_os(PEER_VARIABLE).is_some() {
        let [socket, cues] = [io::stdin().as_fd(), io::stdout().as_fd()].map(|it| it.try_clone_to_owned().unwrap());
        with_deadline(move || theirs(Other { test, socket: Some(socket.into()), cues: cues.into(), child: None }));
        process::exit(0);
    }
    test
}

impl Other {
    /// Starts a peer for the test of this name.
    pub fn start(test: String) -> Self {
        let ((socket, input), (cues, output)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&test, "--exact", "--nocapture"]).env(PEER_VARIABLE, "1");
        let child = command.stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).spawn().unwrap();
        Self { test, socket: Some(socket), cues, child: Some(child) }
    }

    pub fn link(&mut self, device: &Device) -> Result<End> {
        End::new(device, self.socket.take().unwrap())
    }

    /// As `link`, for a peer, which has yet to open its device.
    pub fn open_link(&mut self) -> Result<End> {
        self.link(&Device::from_env()?)
    }

    pub fn cue(&self) {
        (&self.cues).write_all(&[CUE]).unwrap();
    }

    #[track_caller]
    pub fn await_cue(&self) {
        let mut byte = [0];
        while byte != [CUE] {
            (&self.cues).read_exact(&mut byte).expect("the other process has ended");
        }
    }

    /// Gives a cue, and waits for one.
    #[track_caller]
    pub fn exchange_cues(&self) {
        self.cue();
        self.await_cue();
    }

    /// Returns once the peer has stopped, as under a debugger or in a frozen container.
    pub fn stop(&self) {
        // SAFETY: the process is our child, and the pointer is to a local.
        let stopped =
            unsafe { (libc::kill(self.id(), libc::SIGSTOP), libc::waitpid(self.id(), &mut 0, libc::WUNTRACED)) };
        assert_eq!(stopped, (0, self.id()));
    }

    pub fn resume(&self) {
        // SAFETY: the process is our child.
        assert_eq!(unsafe { libc::kill(self.id(), libc::SIGCONT) }, 0);
    }

    pub fn kill(&mut self) {
        self.child.iter_mut().for_each(|child| _ = (child.kill(), child.wait()));
    }

    pub fn await_end(&mut self) -> ExitStatus {
        self.child.as_mut().unwrap().wait().unwrap()
    }

    /// Waits for the peer to end, and requires that it has not failed.
    #[track_caller]
    pub fn join(&mut self) {
        let status = self.await_end();
        assert!(status.success(), "the peer ended with {status}");
    }

    /// Forks a child that does nothing but keep this process's descriptors open, until the other process drops its `Other`.
    pub fn fork_idle_child(&self) {
        let mut hang_up = libc::pollfd { fd: self.cues.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: the child makes only calls that are allowed after a fork.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::poll(&mut hang_up, 1, -1);
                    libc::_exit(0)
                }
                child => assert!(child > 0),
            }
        }
    }

    fn id(&self) -> i32 {
        self.child.as_ref().unwrap().id().cast_signed()
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Ends this process as `kill -9` does.
pub fn die() -> ! {
    // SAFETY: it has no precondition.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

/// Lets this process open about `more` descriptors beside those that it has, and returns its limit. A GPU's driver has dozens.
pub fn limit_descriptors(more: usize) -> usize {
    let limit = fs::read_dir("/proc/self/fd").unwrap().count() + more;
    // SAFETY: the pointer is to a local.
    let status =
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit as _, rlim_max: limit as _ }) };
    assert_eq!(status, 0);
    limit
}

/// Root may have any number of descriptors in flight, so it becomes a user that only the test of that process id has.
pub fn become_ordinary_user(test_process: u32) {
    let user = 30_000 + test_process % 30_000;
    // SAFETY: they have no precondition.
    assert!(unsafe { libc::geteuid() != 0 || libc::setuid(user) == 0 });
}

/// Takes pidfds from this thread and from those that it starts, as an old kernel or a sandbox does.
pub fn refuse_pidfds() {
    let step = |code, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_pidfd_open as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the pointers are to locals.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64);
        libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &filter);
        assert_eq!(libc::syscall(libc::SYS_pidfd_open, process::id(), 0), -1);
    }
}

/// Sends a buffer again for as long as that times out, as a sender that can wait would.
pub fn insist<T, R>(mut buffer: Buffer<T>, send: impl Fn(Buffer<T>) -> Result<R, Refused<Buffer<T>>>) -> Result<R> {
    loop {
        match send(buffer) {
            Err(refused) if matches!(refused.error(), Error::Timeout { .. }) => buffer = refused.into_inner(),
            outcome => return Ok(outcome?),
        }
    }
}
