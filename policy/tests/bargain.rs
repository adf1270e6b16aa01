//! Two standing rules that answer each other.

use intertie_policy::{Bounds, Deal, Reply, narrow};
use intertie_protocol::{Amount, Hash, Offer, Rates, SiteId, Span, Terms, Time, VoId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn terms() -> impl Strategy<Value = Terms> {
    (1..8u64, 0..6u64, 0..4u64, any::<[bool; 2]>()).prop_map(
        |(cpus, least, range, [transit, preemptible])| Terms {
            rates: Rates { cpu_hour: least, gpu_hour: 0 },
            top_rates: Rates { cpu_hour: least + range, gpu_hour: 0 },
            transit,
            preemptible,
            ..Terms::lending(Amount { cpus, ..Amount::UNLIMITED }, vec![VoId([1; 32])])
        },
    )
}

fn bounds() -> impl Strategy<Value = Bounds> {
    (terms(), terms(), 1..4u64, 0..3u64, 0..4u64).prop_map(|(give, take, days, notice, least)| Bounds {
        least_take: Amount { cpus: least.min(take.at_once.cpus), ..Amount::ZERO },
        most: Deal { give, take, expires: Time(0) + Span::days(days), notice: Span::minutes(notice) },
    })
}

fn offer(Deal { give, take, expires, notice }: Deal, round: u8) -> Offer {
    let (partner, issued, series, skew) = (SiteId([0; 32]), Time(0), Hash([0; 32]), Offer::DEFAULT_SKEW);
    Offer {
        partner,
        give,
        take,
        issued,
        expires,
        skew,
        notice,
        invitation: None,
        series,
        version: 1,
        round,
        note: "".into(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn they_agree_within_both_if_they_can_and_else_say_why(sites in [bounds(), bounds()]) {
        let suits = |lender: &Bounds, borrower: &Bounds| {
            let both = narrow(&lender.most.give, &borrower.most.take);
            both.rates.within(both.top_rates) && borrower.least_take.within(both.at_once)
        };
        let is_possible = suits(&sites[0], &sites[1]) && suits(&sites[1], &sites[0]);
        let mut last = offer(sites[0].opening(), 0);
        loop {
            prop_assert!(last.round < 4);
            let (maker, taker) = (&sites[usize::from(last.round % 2)], &sites[usize::from(1 - last.round % 2)]);
            match taker.answer(&last, "site") {
                Reply::Counter(deal, _) => last = offer(*deal, last.round + 1),
                Reply::Accept => {
                    for (signed, lender, borrower) in [(&last.give, maker, taker), (&last.take, taker, maker)] {
                        prop_assert_eq!(&narrow(&narrow(signed, &lender.most.give), &borrower.most.take), signed);
                        prop_assert!(borrower.least_take.within(signed.at_once));
                    }
                    prop_assert!(is_possible && last.expires <= maker.most.expires.min(taker.most.expires));
                    break;
                }
                Reply::Decline(refusal) => {
                    prop_assert!(!is_possible && ["bargain.price", "bargain.amount"].contains(&refusal.rule.as_str()));
                    break;
                }
                Reply::Refer(why) => prop_assert!(false, "{why}"),
            }
        }
    }
}
