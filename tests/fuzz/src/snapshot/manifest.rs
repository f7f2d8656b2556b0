//! Manifests, and the envelope around them.

use thawbox_snapshot::{Manifest, PAGE, VmSize, WorkingSet, Workload};
use thawbox_store::Digest;
use thawbox_test_support::{Input, assert_printable, reached};

use super::forgery::{reseal, runs};

const MEMORY_PAGES: u64 = 2048;

/// Decodes a manifest that has been damaged, and mostly sealed again.
pub fn manifest(data: &[u8]) {
    let mut input = Input::new(data);
    let original = make(&mut input).encode();
    let mut bytes = original.clone();
    let flaw = input.below(4);
    match flaw {
        0 => {}
        1 => input.damage(&mut bytes),
        _ => reseal(&mut bytes, &mut input),
    }
    let manifest = match Manifest::decode(&bytes, &"it") {
        Ok(manifest) => manifest,
        Err(error) => {
            assert!(error.is_bad_snapshot(), "{error}");
            assert_printable(&error);
            return reached("refused manifest");
        }
    };
    if bytes != original {
        assert!(flaw > 1, "damage has passed the checksum");
        reached("forged manifest");
    }
    assert_eq!(Manifest::decode(&manifest.encode(), &"it").unwrap(), manifest);
    for WorkingSet { read, written, image, .. } in &manifest.working_sets {
        assert!(read.runs().chain(written.runs()).all(|run| run.end <= manifest.size.memory / PAGE as u64));
        for pages in [read, written, image] {
            assert!(
                pages.runs().is_sorted_by(|run, next| run.end < next.start) && pages.count() <= pages.end()
            );
            assert!(pages.runs().all(|run| pages.contains(run.start) && !pages.contains(run.end)));
        }
    }
    if let Some(set) = manifest.working_set_for(&Workload { program: "python3".into(), with_mounts: false }) {
        assert!("python3".starts_with(&set.workload.program) && !set.workload.with_mounts);
    }
}

pub(super) fn make(input: &mut Input) -> Manifest {
    let digest = |input: &mut Input| Digest([input.any(); 32]);
    let set = |input: &mut Input| WorkingSet {
        workload: Workload { program: input.text(2, &["python", "3", "node"]), with_mounts: input.any() },
        read: runs(input, MEMORY_PAGES).into(),
        written: runs(input, MEMORY_PAGES).into(),
        image: runs(input, MEMORY_PAGES).into(),
    };
    let memory = input.mostly(MEMORY_PAGES * PAGE as u64);
    Manifest {
        size: VmSize { cpus: input.any(), memory, disk: input.edge() },
        image: digest(input),
        memory: input.several(2, digest),
        disk: input.several(2, digest),
        vm_state: input.bytes(8),
        agent_version: input.any(),
        working_sets: input.several(2, set),
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(manifest, 10_000, &["refused manifest", "forged manifest"]);
}
