//! What a profile books besides nodes, each for just the phase that needs it.

use std::ops::Range;

use intertie_protocol::{Name, Span, Time};

/// Something that comes in numbered units.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub name: Name,
    pub units: Range<u64>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Only their number matters, as with licences.
    Counted,
    /// A cluster gets particular ones, as with accounts.
    Named,
    /// And those follow each other, as with addresses.
    Contiguous,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Setup,
    Run,
    Teardown,
    Always,
}

/// When a cluster is in each phase.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// It may end before the run begins.
    pub setup: Range<Time>,
    pub run: Range<Time>,
    /// The end of the teardown.
    pub end: Time,
}

impl Schedule {
    pub fn of(&self, phase: Phase) -> Range<Time> {
        match phase {
            Phase::Setup => self.setup.clone(),
            Phase::Run => self.run.clone(),
            Phase::Teardown => self.run.end..self.end,
            Phase::Always => self.setup.start..self.end,
        }
    }
}

/// What one cluster has of a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub resource: Name,
    pub phase: Phase,
    pub count: u64,
    /// Empty where only the number matters.
    pub units: Vec<Range<u64>>,
}

/// The claims that clusters hold, each with its time.
#[derive(Default)]
pub struct Stock<'a>(pub Vec<(&'a Claim, Range<Time>)>);

impl Stock<'_> {
    fn during<'b>(
        &'b self,
        resource: &'b Name,
        time: &'b Range<Time>,
    ) -> impl Iterator<Item = &'b (&'b Claim, Range<Time>)> {
        self.0.iter().filter(move |(claim, held)| claim.resource == *resource && overlap(held, time))
    }

    fn peak(&self, resource: &Name, time: &Range<Time>) -> u64 {
        let changes = self.during(resource, time).flat_map(|(claim, held)| {
            [(held.start, i128::from(claim.count)), (held.end, -i128::from(claim.count))]
        });
        let mut changes: Vec<_> = changes.collect();
        changes.sort();
        let sums = changes.into_iter().scan(0, |sum, (_, change)| {
            *sum += change;
            Some(*sum)
        });
        sums.max().unwrap_or(0).try_into().unwrap_or(u64::MAX)
    }

    /// The lowest units that are free all that time.
    pub fn claim(&self, resource: &Resource, count: u64, phase: Phase, schedule: &Schedule) -> Option<Claim> {
        let time = schedule.of(phase);
        let claim = Claim { resource: resource.name.clone(), phase, count, units: vec![] };
        if resource.kind == Kind::Counted {
            return self.allows(resource.units.end - resource.units.start, &claim, &time).then_some(claim);
        }
        let mut taken: Vec<_> =
            self.during(&resource.name, &time).flat_map(|(claim, _)| claim.units.clone()).collect();
        taken.push(resource.units.end..u64::MAX);
        taken.sort_by_key(|units| units.start);
        let (mut units, mut next, mut left) = (Vec::new(), resource.units.start, count);
        for held in taken {
            let gap = held.start.min(resource.units.end).saturating_sub(next).min(left);
            if gap > 0 && (gap == left || resource.kind == Kind::Named) {
                units.push(next..next + gap);
                left -= gap;
            }
            next = next.max(held.end);
        }
        (left == 0).then_some(Claim { units, ..claim })
    }

    /// Whether a claim could be held at that time, of a resource that has so many `units`.
    pub fn allows(&self, units: u64, claim: &Claim, time: &Range<Time>) -> bool {
        let mut taken = self.during(&claim.resource, time).flat_map(|(other, _)| &other.units);
        match claim.units.is_empty() {
            true => self.peak(&claim.resource, time).saturating_add(claim.count) <= units,
            false => !taken.any(|other| claim.units.iter().any(|own| overlap(own, other))),
        }
    }

    /// The starts that are worth trying for a set-up of `pad` that is over by `ready`, the latest first.
    pub fn setup_starts(&self, pad: Span, earliest: Time, ready: Time) -> Vec<Time> {
        let others =
            self.0.iter().filter(|(claim, _)| claim.phase != Phase::Always).map(|(_, held)| held.start);
        let ends = others.filter(|start| *start < ready).chain([ready]);
        let mut starts: Vec<_> = ends.filter(|end| *end >= earliest + pad).map(|end| end - pad).collect();
        starts.sort_by(|one, other| other.cmp(one));
        starts.dedup();
        starts
    }
}

fn overlap<T: Ord>(one: &Range<T>, other: &Range<T>) -> bool {
    one.start < other.end && other.start < one.end
}
