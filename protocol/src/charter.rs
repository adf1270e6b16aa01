//! A virtual organisation's statement about itself, and what its sites answer.

use serde::{Deserialize, Serialize};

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
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Person {
    pub site: SiteId,
    /// `*` is every user of the site.
    pub user: String,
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
        Self { path, members: vec![], managers: vec![], share: 1, quota: Quota::NONE, allowances: vec![] }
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
    const LARGEST: usize = 768 << 10;
    const MOST_SITES: usize = 256;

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
        }
    }

    /// The first charter of the VO that holds a site's own users.
    pub fn of_site(name: Name, site: SiteId, issued: Time) -> Self {
        let mut charter = Self::new(name, site, issued);
        charter.groups[0].members.push(Person { site, user: "*".into() });
        charter
    }

    pub fn is_dissolved(&self) -> bool {
        self.vouchers.is_empty()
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

    fn check(&self) -> Result<(), Invalid> {
        require(codec::encode(self).len() <= Self::LARGEST, "a charter is larger than 768K")?;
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
