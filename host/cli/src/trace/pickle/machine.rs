//! The pickle stack machine, with only the instructions that build plain data.

use std::io::Read;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::heap::{Heap, Value};
use super::input::Input;
use super::literal::{self, Damaged};
use super::opcode as op;
use crate::output::excerpt;
use crate::trace::limits::{self, Limit};

/// A decoded pickle.
pub struct Pickle {
    pub heap: Heap,
    pub root: Value,
}

const NEWEST_PROTOCOL: u8 = 5;

const UNDERFLOW: Damaged = Damaged("an instruction lacks its operands");

struct Machine<R> {
    input: Input<R>,
    heap: Heap,
    stack: Vec<Value>,
    /// The stack's height at each open mark, rising. None exceeds the present height.
    marks: Vec<usize>,
    /// The values that later instructions may refer to again.
    memo: Vec<Option<Value>>,
}

pub fn decode(content: impl Read) -> Result<Pickle> {
    let input = Input::new(content);
    let mut machine = Machine { input, heap: Heap::default(), stack: Vec::new(), marks: Vec::new(), memo: Vec::new() };
    loop {
        let offset = machine.input.offset;
        if let Some(root) = machine.step().with_context(|| format!("byte {offset}"))? {
            machine.input.finish()?;
            machine.heap.check_nesting(root)?;
            return Ok(Pickle { heap: machine.heap, root });
        }
    }
}

impl<R: Read> Machine<R> {
    /// Carries out one instruction. The last one gives the pickle's value.
    fn step(&mut self) -> Result<Option<Value>> {
        match self.input.array()? {
            [op::STOP] => return self.top().map(Some),
            [opcode] => self.execute(opcode)?,
        }
        self.check_footprint(0)?;
        Ok(None)
    }

    fn execute(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => match self.input.array()? {
                [..=NEWEST_PROTOCOL] => {}
                [protocol] => {
                    bail!("the pickle uses protocol {protocol}, and 5 is the newest known; save it with `protocol=5`")
                }
            },
            // A frame only says how much may be read ahead.
            op::FRAME => _ = self.input.array::<8>()?,

            op::MARK if self.marks.len() == limits::NESTING => bail!(Limit::Nesting),
            op::MARK => self.marks.push(self.stack.len()),
            op::POP if self.marks.last() == Some(&self.stack.len()) => _ = self.marks.pop(),
            op::POP => self.stack.truncate(self.last(1)?),
            op::POP_MARK => self.marked().map(|start| self.stack.truncate(start))?,

            op::MEMOIZE => self.remember(self.memo.len() as u64)?,
            op::BINPUT => self.input.unsigned::<1>().and_then(|i| self.remember(i))?,
            op::LONG_BINPUT => self.input.unsigned::<4>().and_then(|i| self.remember(i))?,
            op::PUT => self.input.decimal_index().and_then(|i| self.remember(i))?,

            op::APPEND => self.append(self.last(1)?)?,
            op::APPENDS | op::ADDITEMS => self.marked().and_then(|start| self.append(start))?,
            op::SETITEM => self.set_items(self.last(2)?)?,
            op::SETITEMS => self.marked().and_then(|start| self.set_items(start))?,

            _ if self.stack.len() == limits::LOOSE_VALUES => bail!(Limit::LooseValues),
            _ => {
                let value = self.evaluate(opcode)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// Carries out an instruction that makes a value.
    fn evaluate(&mut self, opcode: u8) -> Result<Value> {
        let Self { input, heap, .. } = self;
        let int = |heap: &mut Heap, int: Option<i128>| int.map_or(Value::Huge, |i| heap.new_int(i));
        let text = |heap: &mut Heap, bytes| heap.new_text(&String::from_utf8_lossy(bytes));

        Ok(match opcode {
            op::DUP => self.top()?,
            op::BINGET => input.unsigned::<1>().and_then(|i| self.recall(i))?,
            op::LONG_BINGET => input.unsigned::<4>().and_then(|i| self.recall(i))?,
            op::GET => input.decimal_index().and_then(|i| self.recall(i))?,

            op::NONE => Value::None,
            op::NEWTRUE | op::NEWFALSE => Value::Bool,
            op::BININT1 => Value::Int(u8::from_le_bytes(input.array()?).into()),
            op::BININT2 => Value::Int(u16::from_le_bytes(input.array()?).into()),
            op::BININT => Value::Int(i32::from_le_bytes(input.array()?)),
            op::LONG1 => int(heap, literal::binary_int(input.counted::<1>()?)),
            op::LONG4 => int(heap, literal::binary_int(input.counted::<4>()?)),
            op::INT | op::LONG => match input.line()? {
                b"00" | b"01" => Value::Bool,
                line => int(heap, literal::decimal_int(line)?),
            },
            op::FLOAT => input.line().map(|_| Value::Float)?,
            op::BINFLOAT => input.array::<8>().map(|_| Value::Float)?,

            op::UNICODE => heap.new_text(&literal::escaped_text(input.line()?)?),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => text(heap, input.counted::<1>()?),
            op::BINUNICODE | op::BINSTRING => text(heap, input.counted::<4>()?),
            op::BINUNICODE8 => text(heap, input.counted::<8>()?),
            op::SHORT_BINBYTES => input.counted::<1>().map(|_| Value::Bytes)?,
            op::BINBYTES => input.counted::<4>().map(|_| Value::Bytes)?,
            op::BINBYTES8 | op::BYTEARRAY8 => input.counted::<8>().map(|_| Value::Bytes)?,

            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => self.list(self.stack.len()),
            op::TUPLE1 => self.list(self.last(1)?),
            op::TUPLE2 => self.list(self.last(2)?),
            op::TUPLE3 => self.list(self.last(3)?),
            op::LIST | op::TUPLE | op::FROZENSET => self.marked().map(|start| self.list(start))?,
            op::EMPTY_DICT => self.dict(self.stack.len())?,
            op::DICT => self.marked().and_then(|start| self.dict(start))?,

            _ => return Err(self.refusal(opcode)?),
        })
    }

    /// Why an instruction that builds no data is not carried out.
    fn refusal(&mut self, opcode: u8) -> Result<Error> {
        let name = match opcode {
            op::GLOBAL | op::INST => {
                let module = String::from_utf8_lossy(self.input.line()?).into_owned();
                format!("{module}.{}", String::from_utf8_lossy(self.input.line()?))
            }
            op::STACK_GLOBAL => match self.stack[..] {
                [.., Value::Text(module), Value::Text(name)] => {
                    format!("{}.{}", self.heap.text(module), self.heap.text(name))
                }
                _ => bail!(UNDERFLOW),
            },
            op::REDUCE | op::BUILD | op::OBJ | op::NEWOBJ | op::NEWOBJ_EX => "a call".into(),
            op::EXT1 | op::EXT2 | op::EXT4 => "an extension".into(),
            op::PERSID | op::BINPERSID => "a persistent id".into(),
            _ => bail!(Damaged("an instruction is unknown")),
        };
        let name = excerpt(&name);
        Ok(anyhow!(
            "the pickle refers to Python code ({name}), so it is not a memory snapshot, which is plain data; nothing was run"
        ))
    }

    /// Where the top `count` values start. An instruction may not reach below an open mark.
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        Ok(self.stack.len().checked_sub(count).filter(|&start| start >= floor).ok_or(UNDERFLOW)?)
    }

    /// Closes the newest mark, and says where the values above it start.
    fn marked(&mut self) -> Result<usize> {
        Ok(self.marks.pop().ok_or(UNDERFLOW)?)
    }

    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    /// The container that the values from `start` up are to be added to.
    fn target(&self, start: usize) -> Result<Value> {
        Ok(self.stack[self.last(self.stack.len() - start + 1)?])
    }

    /// Takes the values from `start` up as the items of a new list.
    fn list(&mut self, start: usize) -> Value {
        let list = self.heap.new_container(&self.stack[start..]);
        self.stack.truncate(start);
        Value::List(list)
    }

    /// Takes the values from `start` up as the keys and values of a new dict.
    fn dict(&mut self, start: usize) -> Result<Value> {
        let dict = self.heap.new_container(pairs(&self.stack[start..])?);
        self.stack.truncate(start);
        Ok(Value::Dict(dict))
    }

    fn append(&mut self, start: usize) -> Result<()> {
        let Value::List(list) = self.target(start)? else { bail!(Damaged("items are added to what is no list")) };
        self.heap.extend(list, &self.stack[start..]);
        self.stack.truncate(start);
        Ok(())
    }

    fn set_items(&mut self, start: usize) -> Result<()> {
        let Value::Dict(dict) = self.target(start)? else { bail!(Damaged("keys are set in what is no dict")) };
        self.heap.extend(dict, pairs(&self.stack[start..])?);
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, index: u64) -> Result<()> {
        // Python numbers its memo densely, but a damaged index could ask for gigabytes at once.
        if let Some(gap) = index.checked_sub(self.memo.len() as u64) {
            self.check_footprint(gap.saturating_mul(size_of::<Value>() as u64))?;
            self.memo.resize(index as usize + 1, None);
        }
        self.memo[index as usize] = Some(self.top()?);
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Value> {
        let value = usize::try_from(index).ok().and_then(|index| *self.memo.get(index)?);
        Ok(value.ok_or(Damaged("a reference leads nowhere"))?)
    }

    /// Keeps memory, with `extra` bytes more, in proportion to the input that has been read.
    fn check_footprint(&self, extra: u64) -> Result<()> {
        let used = self.heap.footprint() + size_of_val(&*self.stack) + size_of_val(&*self.memo);
        let allowed = limits::DECODED_FLOOR + limits::EXPANSION * self.input.offset;
        ensure!(extra.saturating_add(used as u64) <= allowed.min(limits::DECODED_CEILING), Limit::Decoded);
        Ok(())
    }
}

fn pairs(items: &[Value]) -> Result<&[Value]> {
    ensure!(items.len().is_multiple_of(2), Damaged("a key has no value"));
    Ok(items)
}
