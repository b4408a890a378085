//! The reactor's tasks, and which to step next.
//!
//! - Tasks that are sure to end in order form a sequence. The first of each sequence is stepped in every round.
//! - Any other task is stepped when it is new, when it has been woken, and at its alarm. In between, unless it has parked, it
//!   is in the rotation, from which each round steps a few.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::pin::Pin;
use std::task::Waker;
use std::time::Duration;

/// Tasks that end in the order of their ranks. Of two with the same rank, the older is first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sequence {
    /// Waits for the timeline with this index.
    Timeline(usize),
    /// Waits for the word at this address, which another process raises.
    Word(usize),
    /// Waits for the device to fault.
    Health,
    /// Copies through the pinned memory that is reserved for futures, one at a time.
    Reserve,
}

/// A tick, and how far into that tick's work.
pub type Rank = (u64, usize);

/// A task's sequence and its rank there, if it is in one.
pub type Position = Option<(Sequence, Rank)>;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(u64);

/// It is dropped, and never polled again, when it has ended or been cancelled.
pub struct Task {
    pub future: Pin<Box<dyn Future<Output = ()> + Send>>,
    pub waker: Waker,
}

#[derive(Default)]
struct Entry {
    /// None while it is being stepped.
    task: Option<Task>,
    position: Position,
    alarm: Option<Duration>,
    is_woken: bool,
    is_parked: bool,
    is_in_rotation: bool,
}

/// Times count from any one moment. The queues keep the ids of tasks that no longer belong in them, and skip those.
#[derive(Default)]
pub struct Schedule {
    latest: TaskId,
    entries: BTreeMap<TaskId, Entry>,
    sequences: HashMap<Sequence, BTreeSet<(Rank, TaskId)>>,
    alarms: BTreeSet<(Duration, TaskId)>,
    woken: VecDeque<TaskId>,
    /// Those that were woken during their own step. They wait for the next round, or one could keep the thread spinning.
    deferred: Vec<TaskId>,
    rotation: VecDeque<TaskId>,
}

impl Schedule {
    pub fn add(&mut self, position: Position, task: impl FnOnce(TaskId) -> Task) -> TaskId {
        self.latest.0 += 1;
        let id = self.latest;
        self.entries.insert(id, Entry { task: Some(task(id)), position, ..Entry::default() });
        match position {
            Some((sequence, rank)) => _ = self.sequences.entry(sequence).or_default().insert((rank, id)),
            None => self.wake(id),
        }
        id
    }

    /// Forgets a task, and returns it unless it is being stepped.
    pub fn remove(&mut self, id: TaskId) -> Option<Task> {
        self.set_alarm(id, None);
        let Entry { task, position, .. } = self.entries.remove(&id)?;
        if let Some((sequence, rank)) = position
            && let Some(tasks) = self.sequences.get_mut(&sequence)
            && tasks.remove(&(rank, id))
            && tasks.is_empty()
        {
            self.sequences.remove(&sequence);
        }
        task
    }

    pub fn contains(&self, id: TaskId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn wake(&mut self, id: TaskId) {
        if let Some(entry) = self.entries.get_mut(&id)
            && !std::mem::replace(&mut entry.is_woken, true)
        {
            if entry.task.is_some() { self.woken.push_back(id) } else { self.deferred.push(id) }
        }
    }

    pub fn set_alarm(&mut self, id: TaskId, alarm: Option<Duration>) {
        if let Some(entry) = self.entries.get_mut(&id) {
            std::mem::replace(&mut entry.alarm, alarm).inspect(|&old| _ = self.alarms.remove(&(old, id)));
            self.alarms.extend(alarm.map(|alarm| (alarm, id)));
        }
    }

    /// Keeps a task out of the rotation until after its next step.
    pub fn park(&mut self, id: TaskId) {
        self.entries.entry(id).and_modify(|entry| entry.is_parked = true);
    }

    /// Takes a task out, to step it.
    pub fn take(&mut self, id: TaskId) -> Option<Task> {
        let entry = self.entries.get_mut(&id)?;
        (entry.is_woken, entry.is_parked) = (false, false);
        entry.task.take()
    }

    /// Undoes `take`, for a task that has not been removed meanwhile.
    pub fn put_back(&mut self, id: TaskId, task: Task) {
        let entry = self.entries.get_mut(&id).expect("the task has its entry");
        entry.task = Some(task);
        if entry.belongs_in_rotation() && !std::mem::replace(&mut entry.is_in_rotation, true) {
            self.rotation.push_back(id);
        }
    }

    /// Returns each sequence, with its length.
    pub fn begin_round(&mut self) -> Vec<(Sequence, usize)> {
        self.woken.extend(self.deferred.drain(..));
        self.sequences.iter().map(|(&sequence, tasks)| (sequence, tasks.len())).collect()
    }

    pub fn first_in(&self, sequence: Sequence) -> Option<TaskId> {
        self.sequences.get(&sequence)?.first().map(|&(_, id)| id)
    }

    /// A task whose alarm has come, or else the one that was woken first.
    pub fn next_due(&mut self, now: Duration) -> Option<TaskId> {
        if let Some(&(_, id)) = self.alarms.first().filter(|&&(alarm, _)| alarm <= now) {
            self.set_alarm(id, None);
            return Some(id);
        }
        std::iter::from_fn(|| self.woken.pop_front())
            .find(|id| self.entries.get(id).is_some_and(|entry| entry.is_woken))
    }

    /// When a task is next due, if none is woken meanwhile.
    pub fn next_due_at(&self) -> Option<Duration> {
        if self.woken.is_empty() { self.alarms.first().map(|&(alarm, _)| alarm) } else { Some(Duration::ZERO) }
    }

    /// Takes up to `count` tasks from the front of the rotation.
    pub fn rotate(&mut self, count: usize) -> Vec<TaskId> {
        let leave = |id: &TaskId| {
            self.entries.get_mut(id).is_some_and(|entry| {
                entry.is_in_rotation = false;
                entry.belongs_in_rotation()
            })
        };
        std::iter::from_fn(|| self.rotation.pop_front()).filter(leave).take(count).collect()
    }

    /// Whether a round may have anything to step that is not due.
    pub fn needs_rounds(&self) -> bool {
        !self.sequences.is_empty() || !self.deferred.is_empty() || !self.rotation.is_empty()
    }
}

impl Entry {
    fn belongs_in_rotation(&self) -> bool {
        self.position.is_none() && !self.is_woken && !self.is_parked
    }
}
