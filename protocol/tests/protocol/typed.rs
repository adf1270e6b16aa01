//! What people type: durations, sizes, amounts, names and ids.

use std::fmt::Debug;
use std::str::FromStr;

use intertie_protocol::*;

use crate::sample::{START, amount, name};

#[track_caller]
fn reads<T: FromStr<Err = ParseError> + PartialEq + Debug>(expected: T, texts: &[&str]) {
    for text in texts {
        assert_eq!(text.parse::<T>().as_ref(), Ok(&expected), "{text:?}");
    }
}

#[track_caller]
fn rejects<T: Debug>(parse: impl Fn(&str) -> Result<T, ParseError>, complaint: &str, texts: &[&str]) {
    for text in texts {
        assert_eq!(parse(text).expect_err(text).to_string(), format!("{text:?} is not {complaint}"));
    }
}

fn limit(text: &str) -> Result<Amount, ParseError> {
    Amount::parse(text, Amount::UNLIMITED)
}

#[test]
fn durations_with_units_ignore_case_and_spacing() {
    reads(Span(90_000), &["90s", "90S", " 90s\n", "90 s", "90 seconds", "1m30s", "1.5m"]);
    reads(Span(5_400_000), &["1h30m", "1H30M", "1h 30m", "1 hour, 30 minutes", "1.5 hours", "90min"]);
    reads(Span(172_800_000), &["2d", "2D", "2 days", "48h"]);
    reads(Span::days(7), &["1w"]);
    reads(Span(250), &["250ms", "0.25s"]);
    reads(Span::ZERO, &["0", "0s"]);
}

#[test]
fn durations_take_slurms_six_forms() {
    reads(Span::minutes(30), &["30", " 30 ", "030", "30:00", "00:30:00"]);
    reads(Span::seconds(90), &["1:30", "01:30", "0:90"]);
    reads(Span::minutes(90), &["01:30:00", "1:30:00", "0-1:30"]);
    reads(Span::hours(36), &["1-12", "1-12:00", "1-12:00:00", "36:00:00"]);
    reads(Span::seconds(93_784), &["1-02:03:04"]);
}

#[test]
fn a_wrong_duration_is_answered_with_examples() {
    let hint = "a duration: write it like 90s, 1h30m, 2d, 01:30:00 or 1-12:00:00; a bare number is minutes";
    rejects(Span::from_str, hint, &["", " ", "soon", "h", "5x", "1h30", "30m1h", "1.5", "1 month", "1y"]);
    rejects(Span::from_str, hint, &["-5", "-5m", "5m ago", "1-", "1:", ":30", "1:2:3:4", "1-2-3", "５"]);
}

#[test]
fn a_duration_is_at_most_ten_years() {
    reads(Span::LONGEST, &["3650d", "3650-0"]);
    let texts = ["3651d", "3650d 1ms", "3650-00:00:01", "18446744073709551615"];
    rejects(Span::from_str, "a duration: the longest is 3650d", &texts);
}

#[test]
fn a_duration_is_shown_as_it_can_be_typed() {
    for (span, text) in [(0, "0s"), (90_000, "1m30s"), (5_400_000, "1h30m"), (90_061_001, "1d1h1m1s1ms")] {
        assert_eq!(Span(span).to_string(), text);
        reads(Span(span), &[text]);
    }
}

#[test]
fn a_time_is_shown_in_utc_to_the_millisecond() {
    assert_eq!(START.to_string(), "2026-01-01T00:00:00.000Z");
    assert_eq!((START + Span(61_007)).to_string(), "2026-01-01T00:01:01.007Z");
    assert_eq!(format!("{:.0}", START + Span(999)), "2026-01-01T00:00:00Z");
    assert_eq!(Time(253_402_207_200_000).to_string(), "9999-12-30T22:00:00.000Z");
    for beyond in [Time(253_402_207_200_001), Time::NEVER] {
        assert_eq!(beyond.to_string(), "9999-12-30T22:00:00.999Z");
    }
}

#[test]
fn sizes_are_powers_of_1024_in_any_case_and_spacing() {
    reads(Size(4 << 30), &["4G", "4GB", "4GiB", "4096M", "4g", "4gb", "4GIB", "4 GiB", " 4G\n", "4096"]);
    reads(Size(3 << 29), &["1.5G", "1.5g", "1536MB"]);
    reads(Size(1 << 10), &["1K", "1kB", "1KiB", "1024B", "1024 b"]);
    reads(Size(1 << 40), &["1T", "1TiB"]);
    reads(Size(1 << 60), &["1024P"]);
    reads(Size(0), &["0", "0G"]);
}

#[test]
fn a_wrong_size_is_answered_with_examples() {
    let hint = "a size: write it like 512M, 4G or 1.5TiB; a bare number is mebibytes";
    rejects(
        Size::from_str,
        hint,
        &["", "G", "-1G", "4X", "4iB", "4G4", "4 G B", "1,5G", "1e3", "inf", "NaN"],
    );
    let hint = "a size: the largest is 1024P; a bare number is mebibytes";
    rejects(Size::from_str, hint, &["1025P", "2000000000000"]);
}

#[test]
fn a_size_is_shown_in_its_largest_unit() {
    for (bytes, text) in [(0, "0B"), (1023, "1023B"), (1024, "1K"), (3 << 29, "1.5G"), (1_000_000, "976.56K")]
    {
        assert_eq!(Size(bytes).to_string(), text);
    }
    for (bytes, text) in [(0, "0B"), (3 << 29, "1.5G"), (1500 << 20, "1500M"), (1_000_000, "1000000B")] {
        assert_eq!(format!("{:#}", Size(bytes)), text);
    }
}

#[test]
fn amounts_ignore_case_spacing_and_order() {
    for text in [
        "cpus=8,memory=32G,gpus=1",
        "gpus=1,cpus=8,memory=32768",
        "CPUs=8,Memory=32gb,GPUs=1",
        " cpus = 8 , memory = 32 GiB , gpus = 1 ",
        "cpu=8,mem=32G,gpu=1,",
    ] {
        assert_eq!(limit(text), Ok(amount(8, 32, 1)), "{text:?}");
    }
}

#[test]
fn the_caller_decides_what_an_amount_does_not_name() {
    assert_eq!(limit("cpus=2"), Ok(Amount { cpus: 2, ..Amount::UNLIMITED }));
    assert_eq!(limit("gpus=0"), Ok(Amount { gpus: 0, ..Amount::UNLIMITED }));
    assert_eq!(Amount::parse("memory=4G", Amount::ZERO), Ok(amount(0, 4, 0)));
    assert_eq!(Amount::parse(" Unlimited ", Amount::ZERO), Ok(Amount::UNLIMITED));
}

#[test]
fn a_wrong_amount_is_answered_with_its_cause() {
    let example = "an amount: write it like cpus=8,memory=32G,gpus=1";
    rejects(limit, example, &["", "8", "cpus", "cpus:8", "disk=1G", "cpus=8,,gpus=1"]);
    let whole = "an amount: CPUs and GPUs are whole numbers";
    rejects(limit, whole, &["cpus=", "cpus=1.5", "cpus=-1", "gpus=one", "cpus=99999999999999999999"]);
    rejects(limit, "an amount: name each resource once", &["cpus=1,cpus=2", "mem=1G,MEMORY=1G"]);
    assert_eq!(limit("cpus=1,memory=lots"), Err(Size::from_str("lots").unwrap_err()));
}

#[test]
fn an_amount_is_shown_without_its_unlimited_parts() {
    for text in ["cpus=8,memory=32G,gpus=1", "cpus=2", "memory=1.5G,gpus=0", "unlimited"] {
        assert_eq!(limit(text).unwrap().to_string(), text);
    }
}

#[test]
fn a_name_keeps_its_spelling() {
    for text in ["north", "North", "n", "7", "cern.ch", "tier-2_b", &"x".repeat(63)] {
        assert_eq!(name(text).as_str(), text);
    }
}

#[test]
fn a_name_is_safe_in_a_path_and_a_command_line() {
    let hint = "a name: use up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
    rejects(Name::from_str, hint, &["", "-n", "_n", ".", "..", "a/b", "a b", " north", "north\n", "zürich"]);
    rejects(Name::from_str, hint, &["a\u{1b}[0m", &"x".repeat(64)]);
}

#[test]
fn a_name_is_found_in_any_case_and_spacing() {
    let found = ["north", "NORTH", " North\n", "nort", "north2", ""].map(|text| name("North").matches(text));
    assert_eq!(found, [true, true, true, false, false, false]);
}

#[test]
fn an_id_has_64_digits_in_either_case() {
    reads(Hash([0xab; 32]), &[&"ab".repeat(32), &"AB".repeat(32)]);
    assert_eq!(Hash([0xab; 32]).to_string(), "ab".repeat(32));
    let texts = ["", "abab", &"ab".repeat(33), &"xy".repeat(32)];
    rejects(Hash::from_str, "an id: an id has 64 hexadecimal digits", &texts);
}

#[test]
fn an_error_quotes_at_most_80_characters() {
    let error = Name::from_str(&"é".repeat(500)).unwrap_err().to_string();
    assert!(error.starts_with(&format!("\"{}\" is not a name", "é".repeat(80))), "{error}");
}

#[test]
fn quotas_and_prices_are_read_as_people_type_them_and_hours_hold_whole_jobs() {
    use intertie_protocol::{Rates, Tally, Time, Week};
    let quota = Tally::parse(" CPU=8, mem = 2G, Jobs=3, gpu_hours=1.5,").unwrap();
    assert_eq!(quota.to_string(), "cpus=8,memory=2G,jobs=3,gpu-hours=1.5");
    assert!(
        ["cpus=1,cpus=2", "cpus=-1", "cores=4", "cpu-hours=nan", ""]
            .iter()
            .all(|text| Tally::parse(text).is_err())
    );
    assert_eq!("0.02, GPU-hour=1".parse(), Ok(Rates { cpu_hour: 20_000, gpu_hour: 1_000_000 }));

    // 1970 began on a Thursday.
    let nights: Week = Week::from_fn(|hour| hour >= 5 * 24 || !(8..18).contains(&(hour % 24)));
    let earliest =
        |hours| nights.earliest(Time(0), Span::hours(hours)).map(|start| start.0 / Span::hours(1).0);
    assert_eq!([8, 9, 15, 62, 63].map(earliest), [Some(0), Some(18), Some(42), Some(42), None]);
}
