//! What home sites tell a VO's keeper of their usage and their waiting jobs, and what the keeper tells them of each other.

use std::collections::BTreeMap;

use intertie_protocol::{
    Feature, Group, JobId, Line, Message, Overview, Release, Report, Signed, SiteId, Span, Tally, Time,
    Usage, VoId,
};

use super::{Governing, Vos};
use crate::context::Context;
use crate::ids::GroupKey;
use crate::interface::{Dropped, authorise};
use crate::peers::Peers;
use crate::records::Job;
use crate::timers::Timer;

/// The least time between two reports to a VO's keeper of a change in usage.
const REPORT_GAP: Span = Span::seconds(1);
/// How often leases are looked at and renewed.
const REVIEW_EVERY: Span = Span::minutes(5);
/// How long a job that its quota has let in still counts as waiting for it. It needs that long to get a place.
pub(crate) const CLAIM_LASTS: Span = Span::seconds(20);

/// The site's waiting jobs, as far as a VO's keeper hears of them.
pub(crate) trait Backlog {
    /// The CPUs that each group's jobs are waiting for.
    fn waiting_cpus(&self) -> &BTreeMap<GroupKey, u64>;

    /// The first jobs that wait for the VO's quotas, each with what it would take of them.
    fn waiting_for_quota(&self, vo: VoId, now: Time) -> Vec<(&Job, Tally)>;

    /// When the claim of a job that was let in ends next.
    fn next_claim_ends(&self, vo: VoId, now: Time) -> Time;
}

/// What a holder has said beside its last release. It is not stored.
pub(super) struct Told {
    /// A site of the first release lists no jobs.
    pub(super) lines: Option<Vec<Line>>,
    pub(super) is_leaving: bool,
}

/// What a co-allocation would take of its group's quota, which has no room for it.
pub(super) struct Shortfall {
    group: GroupKey,
    submitted: Time,
    needed: Tally,
}

impl Vos {
    /// Has the VO's keeper told soon of a change in what is used or waited for.
    pub(crate) fn report_soon(&self, cx: &mut Context, id: VoId) {
        let vo = &self.all[&id];
        if !vo.charter().holders.is_empty() {
            cx.timers.no_later_than(Timer::Vo(id), vo.last_report + REPORT_GAP);
        }
    }

    /// Notes what a co-allocation lacks of its quota, or with `None` that it lacks nothing any more.
    pub(crate) fn set_shortfall(&mut self, cx: &mut Context, job: &Job, needed: Option<Tally>) {
        let group = (job.request.vo, job.request.group.clone());
        let earlier = match needed {
            Some(needed) => {
                self.shortfalls.insert(job.id, Shortfall { group, submitted: job.submitted, needed })
            }
            None => self.shortfalls.remove(&job.id),
        };
        if earlier.map(|earlier| earlier.needed) != needed {
            self.report_soon(cx, job.request.vo);
        }
    }

    pub(crate) fn forget_shortfall(&mut self, cx: &mut Context, job: JobId) {
        if let Some(shortfall) = self.shortfalls.remove(&job) {
            self.report_soon(cx, shortfall.group.0);
        }
    }

    /// What each group holds, has spent and waits for at this site.
    pub(crate) fn release_of(&self, vo: VoId, backlog: &dyn Backlog, now: Time) -> Release {
        let (quotas, charter) = (self.quotas(vo), self.known_charter(vo));
        let mut cpus = vec![0u64; charter.groups.len()];
        for ((_, group), count) in backlog.waiting_cpus().iter().filter(|((of, _), _)| *of == vo) {
            for index in Group::lineage(group).filter_map(|path| charter.find(path)) {
                cpus[index] += count;
            }
        }
        let mut intended = vec![Tally::ZERO; charter.groups.len()];
        for (group, time) in self.intended(vo) {
            Group::lineage(group)
                .filter_map(|path| charter.find(path))
                .for_each(|index| intended[index] = intended[index] + time);
        }
        let usage = |(index, group): (usize, &Group)| Usage {
            path: group.path.clone(),
            used: quotas.reported(index, now) + intended[index],
            waiting: cpus[index],
        };
        let groups = charter.groups.iter().enumerate().map(usage);
        let groups = groups.filter(|usage| usage.used != Tally::ZERO || usage.waiting > 0).collect();
        Release { vo, version: charter.version, issued: now, groups }
    }

    /// The first jobs of each group that wait for its quota. Each group gets as many places in the report as any other.
    pub(super) fn lines_of(&self, vo: VoId, backlog: &dyn Backlog, now: Time) -> Vec<Line> {
        let jobs = backlog.waiting_for_quota(vo, now).into_iter();
        let jobs = jobs.map(|(job, needed)| (&job.request.group, job.submitted, job.order, needed));
        let short = self.shortfalls.values().filter(|one| one.group.0 == vo);
        let mut all: Vec<_> =
            jobs.chain(short.map(|one| (&one.group.1, one.submitted, 0, one.needed))).collect();
        all.sort_by_key(|(group, submitted, order, _)| (*group, *submitted, *order));
        let groups = all.chunk_by(|one, other| one.0 == other.0);
        let mut places: Vec<_> = groups.flat_map(|jobs| jobs.iter().enumerate()).collect();
        places.sort_by_key(|(place, job)| (*place, job.1));
        let mut lines: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (_, (group, submitted, _, needed)) in places.into_iter().take(Report::MOST_JOBS) {
            lines.entry(*group).or_default().push((*submitted, *needed));
        }
        lines.into_iter().map(|(path, jobs)| Line { path: path.clone(), jobs }).collect()
    }

    /// At every home site of a VO, begins new periods of its quotas and tells its keeper what the site holds.
    pub(crate) fn review(&mut self, with: &mut Governing, vo: VoId) {
        let (charter, now) = (self.known_charter(vo).clone(), with.cx.now);
        if self.quotas(vo).stale_at() <= now {
            self.restore_charter(with.cx, charter.clone());
        }
        let is_holder = charter.holders.iter().any(|holder| holder.site == self.me);
        let again = if is_holder {
            with.backlog.next_claim_ends(vo, now).min(now + REVIEW_EVERY)
        } else {
            Time::NEVER
        };
        let is_home = is_holder || charter.vouchers.contains(&self.me);
        let stale_at = if is_home { self.quotas(vo).stale_at() } else { Time::NEVER };
        with.cx.timers.set(Timer::Vo(vo), stale_at.min(again));
        if !is_holder {
            return;
        }
        let known = self.vo_mut(vo);
        known.last_report = now;
        let is_time_to_repeat = known.repeated + REVIEW_EVERY <= now;
        if is_time_to_repeat {
            known.repeated = now;
        }
        if charter.keeper != self.me {
            if is_time_to_repeat {
                self.send_vo_key(with.cx, charter.keeper, vo);
            }
            return self.report(with, vo);
        }
        self.keep(with, vo);
        // A new version has gone to every holder already, and brings another review.
        if *self.known_charter(vo) == charter {
            for holder in charter.holders.iter().filter(|_| is_time_to_repeat) {
                if self.all[&vo]
                    .releases
                    .get(&holder.site)
                    .is_none_or(|release| release.version < charter.version)
                {
                    self.send_charter(with.cx, with.peers, holder.site, vo);
                }
            }
            self.send_overviews(with, vo);
        }
    }

    /// Reports to the keeper. The heir gets the release too, so that it knows who goes by which version.
    fn report(&mut self, with: &mut Governing, vo: VoId) {
        let (charter, now) = (self.known_charter(vo).clone(), with.cx.now);
        let heir = charter.heir.filter(|heir| !heir.is_dismissed).map(|heir| heir.site);
        if heir == Some(self.me) {
            // The keeper takes an heir's report to mean that it has the key, and will wait.
            if self.all[&vo].secret.is_none() || !with.cx.is_connected(charter.keeper) {
                return;
            }
            self.promise(with.cx, vo);
        }
        let release = with.cx.sign(self.release_of(vo, with.backlog, now));
        if let Some(heir) = heir.filter(|heir| *heir != self.me) {
            with.cx.send(heir, Message::Release(release.clone()));
        }
        let message = if with.peers.has_feature((charter.keeper, charter.keeper), Feature::Governance) {
            Message::Report(Report {
                release,
                lines: self.lines_of(vo, with.backlog, now),
                is_leaving: self.has_left(vo),
            })
        } else {
            Message::Release(release)
        };
        with.cx.send(charter.keeper, message);
    }

    pub(crate) fn on_report(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        report: Report,
    ) -> Result<(), Dropped> {
        report.check()?;
        self.hear(
            cx,
            peers,
            from,
            report.release,
            Told { lines: Some(report.lines), is_leaving: report.is_leaving },
        )
    }

    pub(crate) fn on_release(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        release: Signed<Release>,
    ) -> Result<(), Dropped> {
        self.hear(cx, peers, from, release, Told { lines: None, is_leaving: false })
    }

    fn hear(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        release: Signed<Release>,
        told: Told,
    ) -> Result<(), Dropped> {
        let vo = release.vo;
        let charter =
            self.charter(vo).ok_or(Dropped::Unauthorised("a release for a VO that is not known here"))?;
        let (is_keeper, is_holder) =
            (charter.keeper == self.me, charter.holders.iter().any(|holder| holder.site == from));
        let is_only_keeper = is_keeper && charter.heir.is_none() && charter.handovers == 0;
        authorise(
            !is_only_keeper || release.version <= charter.version,
            "a release for a version that was never signed",
        )?;
        peers.keys().verify(&release, from)?;
        // The heir settles a difference only while it cannot leave that to the keeper.
        let is_heir = charter.heir.is_some_and(|heir| heir.site == self.me);
        let is_known = release.version <= charter.version;
        if is_holder && release.version != charter.version && !(is_heir && cx.is_connected(charter.keeper)) {
            self.send_charter(cx, peers, from, vo);
        }
        let is_older =
            |known: &Signed<Release>| (known.version, known.issued) <= (release.version, release.issued);
        let known = self.vo_mut(vo);
        if is_holder && (is_heir || is_keeper && is_known) && known.releases.get(&from).is_none_or(is_older) {
            known.releases.insert(from, release);
            known.reports.insert(from, told);
            if is_keeper {
                cx.wake(Timer::Vo(vo));
            }
        }
        Ok(())
    }

    /// Has the keeper stop gathering quota for a site that it can no longer reach.
    pub(crate) fn on_disconnected(&self, cx: &mut Context, site: SiteId) {
        for (vo, known) in &self.all {
            if known.charter().keeper == self.me && known.reports.contains_key(&site) {
                cx.wake(Timer::Vo(*vo));
            }
        }
    }

    fn send_overviews(&mut self, with: &mut Governing, vo: VoId) {
        let (now, due) = (with.cx.now, self.all[&vo].last_overview + REPORT_GAP);
        if now < due {
            return with.cx.timers.no_later_than(Timer::Vo(vo), due);
        }
        self.vo_mut(vo).last_overview = now;
        let own = self.release_of(vo, with.backlog, now);
        for &site in &self.known_charter(vo).vouchers {
            if with.cx.is_connected(site) && with.peers.has_feature((site, site), Feature::Governance) {
                with.cx.send(site, Message::Overview(self.overview_for(with.cx, site, vo, Some(&own))));
            }
        }
    }

    /// What the keeper knows of the holders other than `site`. `own` is its own release, unless it is that site.
    fn overview_for(&self, cx: &Context, site: SiteId, vo: VoId, own: Option<&Release>) -> Overview {
        let known = &self.all[&vo];
        let others = known
            .charter()
            .holders
            .iter()
            .map(|holder| holder.site)
            .filter(|other| ![site, self.me].contains(other));
        let releases =
            others.clone().filter_map(|other| known.releases.get(&other)).map(|release| &**release);
        let mut sums = BTreeMap::new();
        for release in releases.chain(own) {
            for Usage { path, used, waiting } in &release.groups {
                let Some(group) = known.charter().find(path).map(|index| &known.charter().groups[index])
                else {
                    continue;
                };
                let used = if release.issued < group.quota.period_around(cx.now).start {
                    used.held()
                } else {
                    *used
                };
                let sum =
                    sums.entry(path).or_insert(Usage { path: path.clone(), used: Tally::ZERO, waiting: 0 });
                (sum.used, sum.waiting) = (sum.used + used, sum.waiting.saturating_add(*waiting));
            }
        }
        let missing =
            others.filter(|other| !cx.is_connected(*other) || !known.reports.contains_key(other)).collect();
        Overview { vo, issued: cx.now, groups: sums.into_values().collect(), missing }
    }

    pub(crate) fn on_overview(&mut self, from: SiteId, overview: Overview) {
        if let Some(known) = self.all.get_mut(&overview.vo).filter(|known| known.charter().keeper == from)
            && known
                .overview
                .as_ref()
                .is_none_or(|(sender, last)| *sender != from || last.issued <= overview.issued)
        {
            known.overview = Some((from, overview));
        }
    }

    /// What this site knows of the usage at the VO's other home sites.
    pub(crate) fn usage_elsewhere(&self, cx: &Context, vo: VoId) -> Overview {
        let (known, charter) = (&self.all[&vo], self.known_charter(vo));
        if charter.keeper == self.me {
            return self.overview_for(cx, self.me, vo, None);
        }
        let others = charter.holders.iter().map(|holder| holder.site).filter(|site| *site != self.me);
        let nothing = Overview { vo, issued: Time(0), groups: vec![], missing: others.collect() };
        match &known.overview {
            Some((from, last)) if *from == charter.keeper && cx.is_connected(*from) => Overview {
                missing: nothing.missing.into_iter().filter(|site| last.missing.contains(site)).collect(),
                ..last.clone()
            },
            Some((_, last)) => Overview { missing: nothing.missing, ..last.clone() },
            None => nothing,
        }
    }
}

pub(super) type Shortfalls = BTreeMap<JobId, Shortfall>;
