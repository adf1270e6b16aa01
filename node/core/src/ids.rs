//! The ids that the core's machines use to name what they hold.

use intertie_protocol::{Hash, Refusal, SiteId, VoId};

/// The id of a contract. It is the same as the id of the contract's proposal.
pub(crate) type ContractId = Hash;
/// The id of a reservation at its host. It is the id of the reservation's first contract, and stays the same through
/// amendments.
pub(crate) type ReservationId = Hash;
/// The id of an offer. An offer that both sites have signed is one version of an agreement.
pub(crate) type OfferId = Hash;
/// The id that all the versions of one agreement share.
pub(crate) type SeriesId = Hash;
pub(crate) type InvitationId = Hash;
/// The id of one version of a VO's charter.
pub(crate) type CharterId = Hash;

/// The two ends of a path: the partner that it begins with, and the site that would run the job. They may be the same.
pub(crate) type PathEnds = (SiteId, SiteId);
/// A VO and one of its groups.
pub(crate) type GroupKey = (VoId, String);
/// Refusals, each with the site that it is about.
pub(crate) type Refusals = Vec<(SiteId, Refusal)>;
