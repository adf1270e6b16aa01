//! A site's own rules for a VO. They hold for home jobs and guests alike, whatever charter and agreement allow.

use intertie_protocol::{Group, Name, Pool, Rates, Refusal, Rule, RuleName, Shape, Span, Time, VoId};

use crate::admission::within;

/// Of the rules that match a VO, the one that names it most exactly.
pub fn rule_for<'a, T>(rules: &'a [T], rule: impl Fn(&T) -> &Rule, name: &Name, vo: VoId) -> Option<&'a T> {
    rules.iter().filter(|one| rule(one).vo.matches(name, &vo.0)).max_by_key(|one| rule(one).vo.precision())
}

/// The rules on who asks.
pub fn check_welcome(rule: &Rule, group: &str, user: &str) -> Result<(), Refusal> {
    let vo = Group::lineage(group).last().unwrap_or(group);
    let banned = |path: &&str| rule.banned_groups.iter().any(|banned| banned.eq_ignore_ascii_case(path));
    let reason = match Group::lineage(group).find(banned) {
        _ if !rule.welcome => format!("the site takes no jobs of {vo} from this home"),
        Some(path) => format!("the site has banned the group {path}"),
        None if rule.banned_users.iter().any(|banned| banned == user || banned == "*") => {
            format!("the site has banned the user {user}")
        }
        None => return Ok(()),
    };
    Err(Refusal::never(RuleName::SiteBan, reason))
}

/// The rules on what is asked.
pub fn check_rule(rule: &Rule, pool: &Pool, shape: Shape, duration: Span) -> Result<(), Refusal> {
    if rule.pools.as_ref().is_some_and(|pools| !pools.iter().any(|name| name.matches(pool.name.as_str()))) {
        return Err(Refusal::never(RuleName::SitePools, format!("pool {} is not open to the VO", pool.name)));
    }
    within(shape.total(), rule.cap, RuleName::SiteCap, || "the site allows the VO".into())?;
    if rule.hours.earliest(Time(0), duration).is_none() {
        let reason = format!("needs {duration}; the VO's hours at the site have no stretch so long");
        return Err(Refusal::never(RuleName::SiteHours, reason));
    }
    if duration > rule.longest {
        return Err(Refusal::never(
            RuleName::SiteLongest,
            format!("needs {duration}; the site allows the VO {}", rule.longest),
        ));
    }
    Ok(())
}

/// What a guest pays. From an empty pool to a full one, at a `load` of 1000, the price rises through the agreed
/// range; and it is never below the site's price for the VO.
pub fn rates(rule: &Rule, (least, top): (Rates, Rates), load: u16) -> Result<Rates, Refusal> {
    let rise = |least: u64, top: u64| {
        least + (u128::from(top.saturating_sub(least)) * u128::from(load.min(1000)) / 1000) as u64
    };
    let rates = least.zip(top, rise).zip(rule.price, u64::max);
    let reason = || format!("the site's price for the VO is {rates}; the agreement allows {top}");
    if rates.within(top) { Ok(rates) } else { Err(Refusal::never(RuleName::SitePrice, reason())) }
}
