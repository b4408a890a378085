//! A peer that is written in Python, and is timed in turn with our own code.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// A running script. It answers each line of its input with a number.
pub struct Peer {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// Runs the text of a script with `python3`.
    pub fn start(script: &str) -> Self {
        let child = Command::new("python3").args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.expect("the peer needs python3");
        Self { answers: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// The seconds that one run of `work` takes. The peer prepares that when it is first asked for it.
    pub fn time(&mut self, work: &str) -> f64 {
        writeln!(self.child.stdin.as_ref().unwrap(), "{work}").expect("the peer has ended; it needs PyTorch");
        self.answers.next().expect("the peer has ended; it needs PyTorch").unwrap().parse().unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This ends its input first.
        _ = self.child.wait();
    }
}
