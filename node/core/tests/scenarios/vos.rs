//! What a VO's keeper remembers.

use intertie_core::command::{CreateVo, Govern};
use intertie_core::{Governor, Record};
use intertie_protocol::{Change, Edit, Span};

use crate::federation::{Federation, HOME, HOST};

#[test]
fn a_keeper_knows_a_home_that_left_before_former_homes_were_stored() {
    let mut sites = Federation::line(&[1, 1]);
    let create = CreateVo { name: "atlas".parse().unwrap(), user: "ada".into(), secret: [9; 32] };
    let (vo, other, began) = (sites.execute(HOME, create).unwrap(), sites.site(HOST).id(), sites.now);
    for change in [Change::AddSite(other), Change::RemoveSite(other)] {
        let who = Governor { user: "ada".into(), is_admin: true };
        sites
            .execute(HOME, Govern { who, vo, edits: vec![Edit { group: "/atlas".into(), change }] })
            .unwrap();
        sites.wait(Span::minutes(5));
    }
    assert!(sites.site(HOME).charter(vo).unwrap().homes().all(|home| home != other));

    // Release 0.1 had no record of a stance.
    let mut disk = sites.back_up(HOME);
    disk.retain(|_, record| !matches!(record, Record::Stance(_)));
    sites.roll_back(HOME, disk);
    let (keeper, lease) = (sites.site(HOME), sites.site(HOME).charter(vo).unwrap().lease);
    assert!(keeper.homes_since(vo, began).contains(&other));
    assert!(!keeper.homes_since(vo, sites.now + lease * 2).contains(&other));
}
