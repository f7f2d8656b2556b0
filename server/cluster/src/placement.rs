//! Which server is asked first to run a sandbox. That server has the last word.

use crate::objects::ServerSpec;

/// How much of an object's name a server lists among those that it has cached.
pub const CACHED_PREFIX: usize = 8;
/// How many servers are compared. If all were, a burst of starts would go to the same one.
const SAMPLE: usize = 3;
/// A server with a sandbox's layers is chosen until it is this much fuller than one without.
const CACHE_BONUS: f64 = 0.25;

/// A server that is ready, with what runs on it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    /// What it says of itself.
    pub spec: &'a ServerSpec,
    /// Whether it is the one that has the request.
    pub is_local: bool,
    /// How many sandboxes it runs.
    pub sandboxes: usize,
    /// Their bytes of memory.
    pub memory: u64,
}

/// What is known of the sandbox.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Its bytes of memory.
    pub memory: u64,
    /// The format of its snapshot.
    pub format: u32,
    /// A CPU that is known to run its snapshot.
    pub cpu: Option<String>,
    /// Those that are known not to.
    pub unfit_cpus: Vec<String>,
    /// For a new one, its template.
    pub template: Option<String>,
    /// The objects in S3 that it starts from.
    pub objects: Vec<String>,
}

impl Candidate<'_> {
    /// Whether it has room, and may be able to run the snapshot.
    pub fn fits(&self, needs: &Needs) -> bool {
        self.sandboxes < self.spec.max_sandboxes
            && self.spec.max_memory.is_none_or(|most| self.memory + needs.memory <= most)
            && self.spec.format >= needs.format
            && !needs.unfit_cpus.contains(&self.spec.cpu)
    }

    fn is_warm(&self, needs: &Needs) -> bool {
        needs.template.as_ref().is_some_and(|template| self.spec.warm.contains(template))
    }

    /// A lower class is chosen only if there is no server of a higher one. A guest in the local pool saves a hop.
    fn class(&self, needs: &Needs) -> [bool; 3] {
        let is_warm = self.is_warm(needs);
        [needs.cpu.as_ref().is_none_or(|cpu| *cpu == self.spec.cpu), is_warm, is_warm && self.is_local]
    }

    fn cost(&self, needs: &Needs) -> f64 {
        let by_count = self.sandboxes as f64 / self.spec.max_sandboxes as f64;
        let by_memory = self.spec.max_memory.map_or(0.0, |most| self.memory as f64 / most as f64);
        let is_cached = |name: &&String| self.spec.cached.iter().any(|start| name.starts_with(start));
        let cached =
            needs.objects.iter().filter(is_cached).count() as f64 / needs.objects.len().max(1) as f64;
        by_count.max(by_memory) - CACHE_BONUS * cached
    }
}

/// The index of the best of the `candidates` that fit, if any does.
pub fn choose(candidates: &[Candidate], needs: &Needs) -> Option<usize> {
    let mut fitting = Vec::from_iter(candidates.iter().enumerate().filter(|(_, server)| server.fits(needs)));
    let best = fitting.iter().map(|(_, server)| server.class(needs)).max()?;
    fitting.retain(|(_, server)| server.class(needs) == best);
    fastrand::shuffle(&mut fitting);
    // The local one is always in the sample, and wins a tie.
    fitting.sort_by_key(|(_, server)| !server.is_local);
    fitting.truncate(SAMPLE);
    fitting
        .into_iter()
        .min_by(|(_, left), (_, right)| left.cost(needs).total_cmp(&right.cost(needs)))
        .map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_and_format_are_needed_and_then_the_cpu_a_pool_and_the_cache_count_in_that_order() {
        let plain = ServerSpec { max_sandboxes: 10, format: 1, cpu: "a".into(), ..ServerSpec::default() };
        let warm = ServerSpec { warm: vec!["base".into()], ..plain.clone() };
        let cached = ServerSpec { cached: vec!["01234567".into()], ..plain.clone() };
        let other_cpu = ServerSpec { cpu: "b".into(), ..warm.clone() };
        let small = ServerSpec { max_memory: Some(99), ..warm.clone() };
        let old = ServerSpec { format: 0, ..warm.clone() };
        let needs = Needs {
            memory: 100,
            format: 1,
            cpu: Some("a".into()),
            unfit_cpus: vec!["c".into()],
            template: Some("base".into()),
            objects: vec!["0123456789".into()],
        };
        // The first is the local one.
        let choice = |servers: [(&ServerSpec, usize); 2]| {
            let candidate =
                |(index, (spec, sandboxes))| Candidate { spec, is_local: index == 0, sandboxes, memory: 0 };
            choose(&Vec::from_iter(servers.into_iter().enumerate().map(candidate)), &needs)
        };
        assert_eq!(choice([(&plain, 3), (&plain, 3)]), Some(0));
        assert_eq!(choice([(&plain, 3), (&plain, 2)]), Some(1));
        assert_eq!(choice([(&plain, 3), (&cached, 5)]), Some(1));
        assert_eq!(choice([(&plain, 3), (&cached, 6)]), Some(0));
        assert_eq!(choice([(&cached, 0), (&warm, 9)]), Some(1));
        assert_eq!(choice([(&warm, 9), (&warm, 0)]), Some(0));
        assert_eq!(choice([(&other_cpu, 0), (&plain, 9)]), Some(1));
        assert_eq!(choice([(&other_cpu, 0), (&warm, 10)]), Some(0));
        assert_eq!(choice([(&small, 0), (&old, 0)]), None);
        assert_eq!(choice([(&ServerSpec { cpu: "c".into(), ..warm.clone() }, 0), (&warm, 10)]), None);
    }
}
