//! A virtual organisation's statement about itself, and what its sites answer.

use serde::{Deserialize, Serialize};

use crate::codec::Malformed;
use crate::signed::require;
use crate::{Document, Invalid, Name, Quota, Signed, SiteId, Span, Tally, Time, VoId, codec};

/// Signed by the VO's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    pub name: Name,
    /// A higher version replaces a lower one.
    pub version: u64,
    /// Counts the managers' changes, whereas moving an allowance makes only a new version.
    pub edition: u64,
    pub issued: Time,
    /// The site that holds the VO's key.
    pub keeper: SiteId,
    /// The sites that may say who is a member. A VO with none is dissolved.
    pub vouchers: Vec<SiteId>,
    /// How long an allowance lasts unless it is renewed.
    pub lease: Span,
    /// The sites that vouch, or may still run jobs from when they did. Empty if that is the keeper alone.
    pub holders: Vec<Holder>,
    /// In the order of their paths; the first is the whole VO.
    pub groups: Vec<Group>,
    /// This and the next field are written only under the second tag.
    #[serde(skip)]
    pub heir: Option<Heir>,
    /// How often the VO has changed its keeper.
    #[serde(skip)]
    pub handovers: u32,
}

/// The vouching site that also has the VO's key, and may take over if the keeper is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heir {
    pub site: SiteId,
    /// How long the two must have been out of touch. From then on the keeper signs nothing.
    pub after: Span,
    /// The keeper also signs nothing until the heir has released this version or a later one.
    pub must_see: u64,
    /// A dismissed heir never takes over. It is dropped once it has heard that.
    pub is_dismissed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub site: SiteId,
    /// No permit of that site outlasts this, so that a change binds even a site that never hears of it.
    pub expires: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// Such as `/atlas/production`.
    pub path: String,
    pub members: Vec<Person>,
    /// They manage this group and all beneath it.
    pub managers: Vec<Person>,
    /// Its weight beside its siblings when waiting work is ordered.
    pub share: u32,
    pub quota: Quota,
    /// One for each of the charter's holders; none if the quota limits nothing.
    pub allowances: Vec<Allowance>,
    /// What each vouching site keeps of the quota while it is idle. It is written only under the charter's second tag.
    #[serde(skip)]
    pub floor: Tally,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Person {
    pub site: SiteId,
    /// `*` is every user of the site.
    pub user: String,
}

impl Person {
    /// The most bytes of a new name. Once it is encrypted, it takes the 255 that a charter allows.
    pub const LONGEST_NAME: usize = 158;
}

/// One home site's part of a group's quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    /// Its part of the split that the managers want.
    pub weight: u32,
    /// Its part of the quota without borrowing.
    pub nominal: Tally,
    /// The most that it may hold and spend.
    pub cap: Tally,
    /// The most that it may have under this or an earlier charter, for all that the keeper knows.
    pub held: Tally,
    /// What it last reported beyond its part, as after the quota was lowered.
    pub excess: Tally,
}

impl Group {
    pub const DEEPEST: usize = 8;

    pub fn new(path: String) -> Self {
        let (quota, floor) = (Quota::NONE, Tally::ZERO);
        Self { path, members: vec![], managers: vec![], share: 1, quota, allowances: vec![], floor }
    }

    /// A path, then those above it.
    pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(path), |path| {
            path.rsplit_once('/').map(|(parent, _)| parent).filter(|parent| !parent.is_empty())
        })
    }
}

impl Charter {
    /// Leaves room for it in a message.
    pub const LARGEST: usize = 768 << 10;
    const MOST_SITES: usize = 256;
    const SECOND_TAG: &str = "intertie/charter/2";

    /// The first charter of a VO, with one group and no people.
    pub fn new(name: Name, keeper: SiteId, issued: Time) -> Self {
        let (groups, vouchers) = (vec![Group::new(format!("/{name}"))], vec![keeper]);
        Self {
            name,
            version: 1,
            edition: 1,
            issued,
            keeper,
            vouchers,
            lease: Span::days(30),
            holders: vec![],
            groups,
            heir: None,
            handovers: 0,
        }
    }

    /// The first charter of the VO that holds a site's own users.
    pub fn of_site(name: Name, site: SiteId, issued: Time) -> Self {
        let mut charter = Self::new(name, site, issued);
        charter.groups[0].members.push(Person { site, user: "*".into() });
        charter
    }

    /// Whether the charter has anything that only a site with the feature `governance` can read.
    pub fn needs_governance(&self) -> bool {
        self.heir.is_some()
            || self.handovers > 0
            || self.groups.iter().any(|group| group.floor != Tally::ZERO || group.quota.is_monthly())
    }

    /// What each vouching site keeps of each group. A floor is of no use unless the groups above leave room for it, so it counts
    /// for them too, as far as its own group's quota reaches.
    pub fn floors(&self) -> Vec<Tally> {
        let (mut floors, sites) = (vec![Tally::ZERO; self.groups.len()], self.vouchers.len().max(1) as u64);
        if self.groups.iter().all(|group| group.floor == Tally::ZERO) {
            return floors;
        }
        for (index, group) in self.groups.iter().enumerate().rev() {
            let (beneath, cap) = (floors[index], group.quota.cap());
            floors[index] = Tally::from_fn(|measure| {
                group.floor[measure].max(beneath[measure]).min(cap[measure] / sites)
            });
            if let Some(parent) = Group::lineage(&group.path).nth(1).and_then(|parent| self.find(parent)) {
                floors[parent] = floors[parent] + floors[index];
            }
        }
        floors
    }

    pub fn is_dissolved(&self) -> bool {
        self.vouchers.is_empty()
    }

    /// The sites that vouch or still hold an allowance. A site may come twice.
    #[doc(hidden)]
    pub fn homes(&self) -> impl Iterator<Item = SiteId> {
        self.vouchers.iter().copied().chain(self.holders.iter().map(|holder| holder.site))
    }

    /// An index into `groups`.
    pub fn find(&self, path: &str) -> Option<usize> {
        self.groups.binary_search_by(|group| group.path.as_str().cmp(path)).ok()
    }

    pub fn manages(&self, person: &Person, path: &str) -> bool {
        let mut groups = Group::lineage(path).filter_map(|path| self.find(path));
        self.vouchers.contains(&person.site)
            && groups.any(|index| self.groups[index].managers.contains(person))
    }

    /// A member of a group is not thereby one of those above or beneath it. A manager is.
    pub fn admits(&self, person: &Person, path: &str) -> bool {
        let listed = |member: &Person| {
            member.site == person.site && (member.user == person.user || member.user == "*")
        };
        self.find(path)
            .is_some_and(|index| self.groups[index].members.iter().any(listed) || self.manages(person, path))
    }
}

impl Signed<Charter> {
    pub fn vo(&self) -> VoId {
        VoId(self.signer().0)
    }
}

impl Document for Charter {
    const TAG: &'static str = "intertie/charter/1";

    fn write(&self) -> (&'static str, Vec<u8>) {
        if !self.needs_governance() {
            return (Self::TAG, codec::encode(self));
        }
        let floors: Vec<_> = self.groups.iter().map(|group| group.floor).collect();
        (Self::SECOND_TAG, codec::encode(&(self, self.heir, self.handovers, floors)))
    }

    fn read(tag: &str, body: &[u8]) -> Option<Result<Self, Malformed>> {
        let with_more = |(mut charter, heir, handovers, floors): (Self, _, _, Vec<Tally>)| {
            if floors.len() != charter.groups.len() {
                return Err(Malformed("a charter's floors do not match its groups".into()));
            }
            charter.groups.iter_mut().zip(floors).for_each(|(group, floor)| group.floor = floor);
            Ok(Self { heir, handovers, ..charter })
        };
        let charter = match tag {
            Self::TAG => codec::decode(body),
            Self::SECOND_TAG => codec::decode(body).and_then(with_more),
            _ => return None,
        };
        Some(charter.and_then(|charter| match charter.needs_governance() == (tag == Self::SECOND_TAG) {
            true => Ok(charter),
            false => Err(Malformed("a charter does not have the first tag that can hold it".into())),
        }))
    }

    fn check(&self) -> Result<(), Invalid> {
        require(self.write().1.len() <= Self::LARGEST, "a charter is larger than 768K")?;
        require(
            self.heir.is_none_or(|heir| heir.site != self.keeper && self.vouchers.contains(&heir.site)),
            "a charter's heir is its keeper, or does not vouch",
        )?;
        require(
            self.vouchers.len().max(self.holders.len()) <= Self::MOST_SITES,
            "a charter has more than 256 sites",
        )?;
        let rooted = self.groups.first().is_some_and(|root| root.path == format!("/{}", self.name));
        require(
            rooted && self.groups.is_sorted_by(|one, other| one.path < other.path),
            "a charter's groups are out of order",
        )?;
        for (index, group) in self.groups.iter().enumerate() {
            let (parent, name) = group.path.rsplit_once('/').unwrap_or_default();
            require(
                name.parse::<Name>().is_ok() && (index == 0 || self.find(parent).is_some()),
                "a group has no name or no parent",
            )?;
            require(Group::lineage(&group.path).count() <= Group::DEEPEST, "groups are more than 8 deep")?;
            let users = group.members.iter().chain(&group.managers).map(|person| &person.user);
            require(
                users.chain([&group.path]).all(|text| text.len() <= 255),
                "a user or group is longer than 255 bytes",
            )?;
            require(group.share > 0, "a group's share is zero")?;
            group.quota.check()?;
            let expected = if group.quota.limits() { self.holders.len() } else { 0 };
            require(group.allowances.len() == expected, "a group's allowances do not match the holders")?;
        }
        Ok(())
    }
}

/// A home site's word that it has this version of the charter, and so will never again have more of a group than the
/// larger of `used` and its allowance from that version on. This frees the rest for other sites.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub vo: VoId,
    pub version: u64,
    pub issued: Time,
    /// A group that is left out has nothing.
    pub groups: Vec<Usage>,
}

/// Of a group and all beneath it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub path: String,
    pub used: Tally,
    /// CPUs that its waiting jobs ask for.
    pub waiting: u64,
}

impl Document for Release {
    const TAG: &'static str = "intertie/release/1";

    fn check(&self) -> Result<(), Invalid> {
        require(
            self.groups.is_sorted_by(|one, other| one.path < other.path),
            "a release's groups are out of order",
        )
    }
}

impl Release {
    pub fn usage(&self, path: &str) -> Option<&Usage> {
        self.groups
            .binary_search_by(|usage| usage.path.as_str().cmp(path))
            .ok()
            .map(|index| &self.groups[index])
    }
}
