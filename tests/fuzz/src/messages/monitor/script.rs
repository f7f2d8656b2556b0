//! What a hostile monitor says, as frames of its mux.

use std::ops::Range;

use thawbox_guest_protocol::agent::READY_PORT;
use thawbox_protocol::monitor::{
    Activity, Answer, BlockPart, CONSOLE_PORT, CONTROL_PORT, Counters, FAILURE_PORT, Failure, FailureKind,
    FsOp, LOG_PORT, PAGE_PORT, PageRequest, PageSets, Space, Usage,
};
use thawbox_snapshot::PAGE;
use thawbox_test_support::Input;

use crate::messages::mux::{DATA, FINISH, OPEN, frame};

/// The first three channels that the supervisor opens.
pub const CONTROL: u32 = 0;
pub const ACTIVITY: u32 = 2;
pub const AGENT: u32 = 4;

pub fn data(id: u32, bytes: &[u8]) -> Vec<u8> {
    [&frame(id, DATA, bytes.len() as u32)[..], bytes].concat()
}

/// All that a channel will ever carry.
pub fn whole_stream(id: u32, bytes: &[u8]) -> Vec<u8> {
    [data(id, bytes), frame(id, FINISH, 0)].concat()
}

/// A few channels that the monitor opens of its own accord.
pub fn calls(input: &mut Input) -> Vec<u8> {
    let mut frames = Vec::new();
    for id in (1..).step_by(2).take(input.below(4) as usize) {
        let port = input.pick(&[
            CONSOLE_PORT,
            LOG_PORT,
            PAGE_PORT,
            PAGE_PORT,
            FAILURE_PORT,
            READY_PORT,
            CONTROL_PORT,
            80,
        ]);
        let bytes = match port {
            PAGE_PORT => input.several(3, page_request).concat(),
            FAILURE_PORT => {
                let kind =
                    input.pick(&[FailureKind::GuestStopped, FailureKind::BadSnapshot, FailureKind::Other]);
                let failure = Failure { kind, message: input.nasty_text() };
                input.message(&failure)
            }
            _ => input.nasty_text().into(),
        };
        frames.extend(frame(id, OPEN, port));
        frames.extend(if port == PAGE_PORT { data(id, &bytes) } else { whole_stream(id, &bytes) });
    }
    frames
}

/// It asks to share nothing, since the stand-in cannot also be a filler.
fn page_request(input: &mut Input) -> Vec<u8> {
    let part = |input: &mut Input| {
        (input.mostly_below(1), input.pick(&[BlockPart::Base, BlockPart::Patch, BlockPart::Whole]))
    };
    let request = if input.one_in(4) {
        PageRequest::Share(Vec::new())
    } else {
        PageRequest::Send(input.several(3, part))
    };
    input.message(&request)
}

/// Mostly a short run that follows `next`.
fn run(next: &mut u64, input: &mut Input) -> Range<u64> {
    let start = *next + input.below(20);
    *next = start + 1 + input.below(3);
    input.mostly(start)..input.mostly(*next)
}

pub fn answer(input: &mut Input) -> Vec<u8> {
    let mut runs = || input.several(3, |input| run(&mut 0, input));
    let set = Answer::WorkingSet(PageSets { read: runs(), written: runs(), image: runs() });
    let counters = Answer::Counters(Counters { exits: input.edge(), ..Counters::default() });
    let host = Answer::Host { userfaultfd_refusal: Some(input.nasty_text()), missing: Vec::new() };
    let usage = Answer::Usage(Usage {
        memory: input.edge(),
        quotas: vec![(input.nasty_text(), 1)],
        ..Usage::default()
    });
    let answer = input.pick(&[set.clone(), set, counters.clone(), counters, host, usage, Answer::Done]);
    input.message(&answer)
}

/// Reports of what the guest has done on its volumes.
pub fn activity(input: &mut Input) -> Vec<u8> {
    let report = |input: &mut Input| {
        let volume = input.nasty_text();
        let op = input.pick(&[FsOp::Read, FsOp::Rename, FsOp::Symlink]);
        let path = input.nasty_text().into_bytes().into();
        let errno = Some(input.edge() as i32);
        input.message(&Activity { volume, op, path, to: None, errno })
    };
    input.several(4, report).concat()
}

/// The answer to a save. Each page is full of the low byte of its number, plus one.
pub fn save(input: &mut Input) -> Vec<u8> {
    let mut next = [0, 0];
    let mut parts = input.several(6, |input| {
        let space = input.pick(&[Space::Memory, Space::Disk]);
        let pages = run(&mut next[space as usize], input);
        match input.below(32) {
            0..20 => {
                let content = pages.clone().take(4).map(|number| [(number as u8).wrapping_add(1); PAGE]);
                [input.message(&Answer::Pages(space, pages)), Vec::from_iter(content).concat()].concat()
            }
            20..31 => input.message(&Answer::Zeros(space, pages)),
            _ => answer(input),
        }
    });
    let state = Answer::State(input.bytes(8).into());
    parts.insert(input.below(parts.len() as u64 + 1) as usize, input.message(&state));
    parts.push(input.message(&Answer::Done));
    parts.concat()
}
