//! Finds reads of poison that nobody sees, in a strict simulation, by running the launch again with other poison.
//!
//! A byte that holds the poison after both runs was never written. Any other that differs was computed from poison.

use tidegate_device::__private::{Finding, POISON, advice};

use super::operand::{Operand, bytes, first_difference};
use super::runner::{Poisoned, Runner, Watchpoint};
use crate::driver::{Access, Code, Extent};
use crate::error::{KernelBug, KernelReport};
use crate::id::DeviceAddress;

/// The bytes of each operand that may be written.
type Results = Vec<Vec<u8>>;

/// What an absent lane gives in the runs after the first. A least or a greatest value is picked by order, so these are zero,
/// and far above and below it, as any number.
const OTHER_LANES: [u8; 3] = [0, 0x7b, 0xfb];

impl Poisoned {
    /// Each part has its own, so that poison which has been copied is not taken for poison which has stayed.
    fn other_poison(self, round: usize) -> u8 {
        match self {
            Self::Shared => 1,
            Self::Guards => 2,
            Self::Argument(position) => 3 + position as u8,
            Self::AbsentLanes(_) => OTHER_LANES[round],
        }
    }
}

impl Runner<'_> {
    pub fn run_strictly(&self) -> Finding {
        let start = self.results();
        self.run_once()?;
        let shuffles = self.absent_lanes.borrow().len();
        let mut suspects: Vec<_> = self.unwritten.iter().map(|&(_, position)| Poisoned::Argument(position)).collect();
        suspects.extend((self.launch.simulated.sim_kernel.code == Code::Unsafe).then_some(Poisoned::Shared));
        suspects.extend((!self.guards.is_empty()).then_some(Poisoned::Guards));
        suspects.extend((0..shuffles).map(Poisoned::AbsentLanes));
        suspects.dedup();
        if suspects.is_empty() {
            return Ok(());
        }

        let first = self.results();
        let differs = |changed: &[Poisoned], round, watchpoint| {
            self.restore(&start);
            let poison = |part: Poisoned| if changed.contains(&part) { part.other_poison(round) } else { POISON };
            self.attempt(poison, watchpoint).map(|()| self.difference_from(&first))
        };
        let mut rounds = 0..if shuffles > 0 { OTHER_LANES.len() } else { 1 };
        let found = rounds.find_map(|round| Some((round, differs(&suspects, round, None).transpose()?)));
        let Some((round, difference)) = found else {
            self.note_writes(&first);
            return Ok(());
        };
        if !matches!(differs(&[], round, None), Ok(None)) {
            // It differs from run to run anyway, so nothing can be told.
            self.restore(&first);
            self.note_writes(&Results::new());
            return Ok(());
        }
        let (operand, address) = difference?;
        let watchpoint = Watchpoint::on(address);
        let cause =
            suspects.iter().find(|&&suspect| !matches!(differs(&[suspect], round, Some(&watchpoint)), Ok(None)));
        Err(watchpoint.name_writer(self.report(operand, address, *cause.unwrap_or(&suspects[0]))))
    }

    fn outputs(&self) -> impl Iterator<Item = &Operand<'_>> {
        self.operands.iter().filter(|operand| operand.access == Access::Write)
    }

    fn results(&self) -> Results {
        // SAFETY: the operands are the launch's, and no thread is running.
        self.outputs().map(|output| unsafe { bytes(output.extent) }.to_vec()).collect()
    }

    fn restore(&self, results: &Results) {
        // SAFETY: as above.
        self.outputs().zip(results).for_each(|(output, kept)| unsafe { bytes(output.extent) }.copy_from_slice(kept));
    }

    fn difference_from(&self, first: &Results) -> Option<(&Operand<'_>, DeviceAddress)> {
        self.outputs().zip(first).find_map(|(output, first)| {
            let untouched = (POISON, Poisoned::Argument(output.position).other_poison(0));
            // SAFETY: as above.
            let offset = first_difference(first, unsafe { bytes(output.extent) }, |pair| pair != untouched)?;
            Some((output, output.extent.start.byte_add(offset)))
        })
    }

    /// The bytes in which this run and the first agree have been written. With no first, all have.
    fn note_writes(&self, first: &Results) {
        for (number, output) in self.outputs().enumerate() {
            // SAFETY: as above.
            let (second, mut next) = (&*unsafe { bytes(output.extent) }, 0);
            let gaps = std::iter::from_fn(|| {
                let first = first.get(number)?;
                let start = next + first_difference(&first[next..], &second[next..], |_| true)?;
                next = (start..first.len()).find(|&offset| first[offset] == second[offset]).unwrap_or(first.len());
                Some(Extent { start: output.extent.start.byte_add(start), bytes: next - start })
            });
            if let Some(contents) = output.contents() {
                contents.write(output.extent, gaps);
            }
        }
    }

    fn report(&self, output: &Operand<'_>, address: DeviceAddress, cause: Poisoned) -> Box<KernelReport> {
        let (bug, source, advice) = match cause {
            Poisoned::Argument(position) => {
                let operand = self.operands.iter().find(|it| it.position == position).expect("it has unwritten bytes");
                let source = format!("a part of {} that nothing has written", operand.name());
                (KernelBug::UnwrittenRead, source, advice::UNWRITTEN_BUFFER)
            }
            Poisoned::Shared => {
                (KernelBug::UnwrittenRead, "shared memory that nothing has written".into(), advice::UNWRITTEN_SHARED)
            }
            Poisoned::Guards => (
                KernelBug::OutOfBounds,
                "memory outside the arguments".into(),
                "check the index of each read, and that the launch lists each page that it reads",
            ),
            Poisoned::AbsentLanes(_) => (
                KernelBug::AbsentLane,
                "what a shuffle reads from a lane outside its mask".into(),
                "use the value only if its lane is in the mask, or let every lane take part, with a neutral value",
            ),
        };
        let problem = format!("{} depends on {source}", output.element_at(address));
        let mut report = KernelReport::new(bug, &self.launch.name, problem, advice);
        if let Poisoned::AbsentLanes(number) = cause {
            report.threads.push(self.absent_lanes.borrow()[number].clone());
        }
        report
    }
}
