//! Clusters' set-up and teardown hooks, which take time, fail, and are cut short by crashes.

use intertie_core::{Event, HostedReservation};
use intertie_protocol::{Hash, Span};

use super::machine::Chore;
use super::{Fact, Happening, Observer, World};

/// What hooks have left on a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// A hook has begun under the daemon whose `life` is this number.
    Begun(u32),
    Standing,
    Broken,
    Gone,
}

impl<O: Observer> World<O> {
    fn note_build(&mut self, site: usize, id: Hash, build: Build) {
        let builds = &mut self.nodes[site].machine.builds;
        if build == Build::Gone {
            builds.remove(&id)
        } else {
            builds.insert(id, build)
        };
        self.observer.see(self.now, site, Fact::Built(id, build));
    }

    pub(super) fn set_up(&mut self, site: usize, tenancy: &HostedReservation) {
        let (id, life) = (tenancy.id, self.nodes[site].life);
        match self.nodes[site].machine.builds.get(&id) {
            Some(Build::Standing) => self.event(site, Event::SetUp(id, Ok(()))),
            Some(Build::Begun(by)) if *by == life => {}
            Some(_) => self.event(site, Event::SetUp(id, Err("it was cut short".into()))),
            None => {
                self.note_build(site, id, Build::Begun(life));
                let left =
                    tenancy.cluster.as_ref().map_or(Span::ZERO, |one| one.setup.end - self.clock(site));
                let takes = Span(self.rng.u64(..=left.0));
                self.schedule(site, self.now + takes, Happening::Chore(Chore::SetUp(id)));
            }
        }
    }

    pub(super) fn tear_down(&mut self, site: usize, tenancy: &HostedReservation) {
        self.note_build(site, tenancy.id, Build::Broken);
        let takes = Span(self.rng.u64(..=tenancy.cluster.as_ref().map_or(0, |one| one.teardown.0)));
        self.schedule(site, self.now + takes, Happening::Chore(Chore::TearDown(tenancy.id)));
    }

    fn run_hooks(&mut self, site: usize, id: Hash, goal: Build) -> Result<(), String> {
        let fails = self.chance(self.weather.failing_hooks);
        self.note_build(site, id, if fails { Build::Broken } else { goal });
        if fails { Err("a hook ended with status 1".into()) } else { Ok(()) }
    }

    pub(super) fn finish_set_up(&mut self, site: usize, id: Hash) {
        if let Some(Build::Begun(_)) = self.nodes[site].machine.builds.get(&id) {
            let result = self.run_hooks(site, id, Build::Standing);
            self.event(site, Event::SetUp(id, result));
        }
    }

    pub(super) fn finish_teardown(&mut self, site: usize, id: Hash) {
        let result = self.run_hooks(site, id, Build::Gone);
        self.event(site, Event::TornDown(id, result));
    }
}
