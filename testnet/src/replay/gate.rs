//! The VOs' quotas in the central baseline. Each is one count for all sites, with one queue in the order of arrival.

use std::collections::{BTreeMap, VecDeque};

use intertie_policy::Quotas;
use intertie_protocol::{Amount, Charter, Outlook, RootKey, SiteId, Span, Tally, Time};
use intertie_sim::START;

use super::setting::Setting;

const HOME: SiteId = SiteId([0; 32]);

/// A job by its index, with what it holds and for how long it may.
type Asked = (usize, Amount, Span);

struct Line {
    quotas: Quotas,
    waiting: VecDeque<Asked>,
}

impl Line {
    fn path(&self) -> String {
        self.quotas.charter().groups[0].path.clone()
    }
}

/// A job holds its quota from when it is let through until it ends, even while it waits for CPUs.
pub(super) struct Gate {
    lines: BTreeMap<String, Line>,
    holding: BTreeMap<usize, (String, Amount, Span, Time)>,
    free: Vec<usize>,
}

impl Gate {
    pub(super) fn new(setting: &Setting) -> Self {
        let line = |(name, quota): (&intertie_protocol::Name, _)| {
            let mut charter = Charter::new(name.clone(), HOME, START);
            charter.groups[0].quota = quota;
            let charter = RootKey::from_secret(&[1; 32]).sign(charter);
            let quotas = Quotas::new(charter, HOME, Default::default(), Span::LONGEST, START);
            (name.to_string(), Line { quotas, waiting: VecDeque::new() })
        };
        let limited =
            setting.vos.iter().map(|(name, quota)| (name, *quota)).filter(|(_, quota)| quota.limits());
        Self { lines: limited.map(line).collect(), holding: BTreeMap::new(), free: vec![] }
    }

    /// Returns false if the quota could never allow the job.
    pub(super) fn arrive(&mut self, vo: &str, asked @ (job, amount, limit): Asked) -> bool {
        let Some(line) = self.lines.get_mut(vo) else {
            self.free.push(job);
            return true;
        };
        let verdict =
            line.quotas.check(&line.path(), Tally::holding(amount) + Tally::spending(amount, limit), START);
        let is_possible = !verdict.is_err_and(|denial| denial.refusal.outlook == Outlook::Never);
        line.waiting.extend(is_possible.then_some(asked));
        is_possible
    }

    pub(super) fn end(&mut self, job: usize, ran: Span) {
        if let Some((vo, amount, limit, since)) = self.holding.remove(&job)
            && let Some(line) = self.lines.get_mut(&vo)
        {
            line.quotas.release(&line.path(), Tally::holding(amount));
            line.quotas.refund(&line.path(), since, Tally::spending(amount, limit - ran));
        }
    }

    /// When a budget that jobs wait for is next renewed.
    pub(super) fn next_renewal(&self) -> Option<Time> {
        let waited_for = self.lines.values().filter(|line| !line.waiting.is_empty());
        waited_for.map(|line| Time((line.quotas.stale_at() - START).0)).min()
    }

    /// The jobs that may now ask for CPUs.
    pub(super) fn let_through(&mut self, now: Time) -> Vec<usize> {
        let (now, mut passed) = (START + Span(now.0), std::mem::take(&mut self.free));
        for (vo, line) in &mut self.lines {
            if line.quotas.stale_at() <= now {
                let (charter, empty) = (line.quotas.charter().clone(), line.quotas.without_history());
                let account = std::mem::replace(&mut line.quotas, empty).into_account();
                line.quotas = Quotas::new(charter, HOME, account, Span::LONGEST, now);
            }
            let (path, mut index) = (line.path(), 0);
            while let Some(&(job, amount, limit)) = line.waiting.get(index) {
                match line.quotas.check(&path, Tally::holding(amount) + Tally::spending(amount, limit), now) {
                    Err(denial) if denial.crowded => break,
                    Err(_) => index += 1,
                    Ok(()) => {
                        line.quotas.hold(&path, Tally::holding(amount));
                        line.quotas.spend(&path, now, Tally::spending(amount, limit));
                        self.holding.insert(job, (vo.clone(), amount, limit, now));
                        line.waiting.remove(index);
                        passed.push(job);
                    }
                }
            }
        }
        passed
    }
}
