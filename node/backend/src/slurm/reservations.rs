//! Slurm's reservations: what those of others hold, and making the site's own.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use intertie_host::clock::now;
use intertie_protocol::{Hash, Span, Time};
use intertie_slurm_syntax::hostlist;
use jiff::civil::Weekday;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, Zoned};

use super::cluster::Node;
use super::text::{Fields, time};
use super::{SLACK, Slurm};
use crate::User;
use crate::system::Booking;

pub(super) struct Reservation {
    pub(super) name: String,
    pub(super) hosts: Vec<String>,
    users: Vec<String>,
    flags: Vec<String>,
    /// Over all its nodes.
    cores: u64,
    /// Slurm lists these from version 23.02 on, for a reservation that holds only a part of its nodes.
    cores_by_host: BTreeMap<String, u64>,
    start: Time,
    end: Time,
}

impl Reservation {
    fn parse(line: &str) -> Option<Self> {
        let fields = Fields::of(line);
        let list =
            |key| fields.get(key).into_iter().flat_map(|list| list.split(',')).map(Into::into).collect();
        let listed = |pair: &[(&str, &str)]| match pair {
            [("NodeName", host), ("CoreIDs", ids)] => Some((
                host.to_string(),
                hostlist::expand(&format!("c[{ids}]")).map_or(0, |ids| ids.len() as u64),
            )),
            _ => None,
        };
        Some(Self {
            name: fields.get("ReservationName")?.into(),
            hosts: hostlist::expand(fields.get("Nodes")?).ok()?,
            users: list("Users"),
            flags: list("Flags"),
            cores: fields.number("CoreCnt").unwrap_or(u64::MAX),
            cores_by_host: fields.0.windows(2).filter_map(listed).collect(),
            start: time(fields.get("StartTime")?)?,
            end: time(fields.get("EndTime")?)?,
        })
    }

    fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    /// The cores that it holds of each of its nodes. The map is empty if it holds whole nodes.
    pub(super) fn partial_cores(&self, nodes: &BTreeMap<&str, &Node>) -> BTreeMap<String, u64> {
        let all: u64 =
            self.hosts.iter().filter_map(|host| nodes.get(host.as_str())).map(|node| node.cores()).sum();
        if !self.cores_by_host.is_empty() || self.cores >= all {
            return self.cores_by_host.clone();
        }
        self.hosts.iter().map(|host| (host.clone(), self.cores.div_ceil(self.hosts.len() as u64))).collect()
    }

    /// When the turn begins that follows the one that begins at `start`. Slurm repeats by the local clock.
    fn next_start(&self, start: Time) -> Option<Time> {
        let start = Timestamp::from_millisecond(start.0.try_into().ok()?).ok()?.to_zoned(TimeZone::system());
        let is_weekend = |day: &Zoned| matches!(day.weekday(), Weekday::Saturday | Weekday::Sunday);
        let mut days = (1..=7).flat_map(|days| start.checked_add(days.days()));
        let next = match self
            .flags
            .iter()
            .map(String::as_str)
            .find(|flag| flag.ends_with("LY") || flag.starts_with("WEEK"))?
        {
            "HOURLY" => start.checked_add(1.hour()).ok(),
            "DAILY" => days.next(),
            "WEEKLY" => days.last(),
            "WEEKDAY" => days.find(|day| !is_weekend(day)),
            "WEEKEND" => days.find(is_weekend),
            _ => None,
        };
        Some(Time(next?.timestamp().as_millisecond().try_into().ok()?))
    }

    /// The beginning and the end of each time that it holds its nodes. One that repeats has no last.
    pub(super) fn turns(&self) -> impl Iterator<Item = (Time, Time)> {
        let starts = std::iter::successors(Some(self.start), |start| self.next_start(*start));
        starts.map(|start| (start, start + (self.end - self.start))).filter(|(_, end)| *end > now())
    }
}

pub(super) fn list(slurm: &Slurm) -> Result<Vec<Reservation>> {
    Ok(slurm.show("reservation")?.lines().filter_map(Reservation::parse).collect())
}

/// Slurm lets a new reservation overlap one for maintenance, in which its jobs could then not start.
fn check_maintenance(all: &[Reservation], Booking { hosts, start, end, .. }: &Booking) -> Result<()> {
    let may_overlap = |one: &&Reservation| one.has("MAINT") || one.has("OVERLAP");
    for one in all.iter().filter(may_overlap).filter(|one| one.hosts.iter().any(|host| hosts.contains(host)))
    {
        if let Some((from, until)) =
            one.turns().take_while(|(from, _)| *from < *end + SLACK).find(|turn| turn.1 > *start)
        {
            bail!("Slurm's reservation {} has those nodes from {from:.0} to {until:.0}", one.name);
        }
    }
    Ok(())
}

impl Slurm {
    fn update(&self, name: &str, field: &str) -> Result<()> {
        self.run(&["scontrol", "update", &format!("ReservationName={name}"), field]).map(drop)
    }

    pub(super) fn delete_reservation(&self, contract: Hash) -> Result<()> {
        self.run(&["scontrol", "delete", &format!("ReservationName={}", self.manner.name_of(contract))])
            .map(drop)
    }

    /// Lets a user into the reservation of this contract. With `booking` it is made first if it is missing.
    pub(super) fn admit_to(&self, contract: Hash, user: &User, booking: Option<&Booking>) -> Result<String> {
        let name = self.manner.name_of(contract);
        let found = list(self)?.into_iter().find(|one| one.name == name);
        if let (None, Some(booking)) = (&found, booking) {
            self.make_reservation(contract, booking)?;
        }
        if !found.map_or(vec![User::own().name], |one| one.users).contains(&user.name) {
            self.update(&name, &format!("Users+={}", user.name))?;
        }
        Ok(name)
    }

    /// Makes or changes the reservation of a contract. At first only the daemon's own user is in it, since one user whom
    /// Slurm's accounting does not know would make it invalid.
    pub(super) fn make_reservation(&self, contract: Hash, booking: &Booking) -> Result<()> {
        let (Booking { shape, hosts, start, end, .. }, view) = (booking, self.view()?);
        let (name, nodes, mut all) = (self.manner.name_of(contract), view.by_host(), list(self)?);
        let earlier = all.extract_if(.., |one| one.name == name).next();
        let first = hosts
            .first()
            .and_then(|host| nodes.get(host.as_str()))
            .context("Slurm does not know its nodes")?;
        let cores = shape.each.cpus.div_ceil(first.cpus_per_core);
        let is_partial =
            hosts.iter().filter_map(|host| nodes.get(host.as_str())).any(|node| cores < node.cores());
        // Slurm counts in whole seconds.
        let until = *end + SLACK;
        if earlier.as_ref().is_none_or(|earlier| earlier.end + Span::seconds(1) < until) {
            check_maintenance(&all, booking)?;
        }
        let (end, list) =
            (format!("EndTime=uts{}", until.0 / 1000), format!("Nodes={}", hostlist::compress(hosts)));
        let mut users = BTreeSet::from([User::own().name]);
        if let Some(earlier) = earlier {
            let held = earlier.partial_cores(&nodes);
            let has_same_hosts = BTreeSet::from_iter(&earlier.hosts) == BTreeSet::from_iter(hosts);
            match is_partial {
                true if has_same_hosts && !held.is_empty() && held.values().all(|held| *held == cores) => {
                    return self.update(&name, &end);
                }
                false if held.is_empty() => {
                    (!has_same_hosts).then(|| self.update(&name, &list)).transpose()?;
                    return self.update(&name, &end);
                }
                // If it were deleted and made anew, a waiting job could take its cores in between.
                _ if hosts.iter().all(|host| earlier.hosts.contains(host)) => {
                    bail!(
                        "Slurm cannot resize a reservation to or from a part of a node; shrink it by whole nodes, or reserve anew"
                    )
                }
                // A firm job that has not started has got other nodes in a restart or reload.
                _ => self.delete_reservation(contract)?,
            }
            users.extend(earlier.users);
        }
        let mut line = Vec::from(["scontrol", "create", "reservation"].map(String::from));
        line.extend([
            format!("ReservationName={name}"),
            format!(
                "StartTime={}",
                if *start <= now() { "now".into() } else { format!("uts{}", start.0 / 1000) }
            ),
            end,
            list,
            format!("Users={}", Vec::from_iter(users).join(",")),
        ]);
        // Both forms count cores. With a count of nodes beside them, Slurm can book a core twice.
        line.extend(is_partial.then(|| match view.settings.is_at_least((23, 11)) {
            true => format!("TRESPerNode=cpu={cores}"),
            false => format!("CoreCnt={}", vec![cores.to_string(); hosts.len()].join(",")),
        }));
        let said = self.manner.tools.run(None, &line, "")?;
        ensure!(said.contains(&name), "scontrol answered {said:?}");
        Ok(())
    }
}
