//! All the machines of one site.

use crate::adverts::Adverts;
use crate::base::Base;
use crate::coallocations::{Booker, Coallocations};
use crate::consumer::Consumer;
use crate::jobs::Jobs;
use crate::links::Links;
use crate::provider::Provider;
use crate::recovery::CatchUp;
use crate::standing::StandingRules;
use crate::transit::Transit;
use crate::vos::{Governing, Vos};

/// What a site knows. A driver reads it through the queries, and changes it only through [`Site`](crate::Site).
///
/// Each machine may use [`Base`] and the machines that are listed before it.
pub struct State {
    pub(crate) base: Base,
    pub(crate) links: Links,
    pub(crate) standing: StandingRules,
    pub(crate) adverts: Adverts,
    pub(crate) consumer: Consumer,
    pub(crate) provider: Provider,
    pub(crate) transit: Transit,
    pub(crate) jobs: Jobs,
    pub(crate) coallocations: Coallocations,
    pub(crate) catch_up: CatchUp,
}

/// Returns the machine for co-allocations, and the machines that it works with.
pub(crate) fn booking(state: &mut State) -> (&mut Coallocations, Booker<'_>) {
    let State { base, links, consumer, provider, jobs, coallocations, .. } = state;
    (coallocations, Booker { base, links, consumer, provider, jobs })
}

/// Returns the machine for VOs, and what it needs in order to govern a VO.
pub(crate) fn governing(State { base, jobs, .. }: &mut State) -> (&mut Vos, Governing<'_>) {
    let Base { cx, peers, agreements, contracts, restore, vos, .. } = base;
    (vos, Governing { cx, peers, agreements, contracts, restore, backlog: jobs })
}
