//! Who must sign each document, with which key, and that the signature covers every byte.

use intertie_protocol::*;

use crate::sample::*;

/// The neutral point. With it as key and as `R`, and zero as `S`, a lax verifier accepts any message.
const WEAK: [u8; 32] = {
    let mut point = [0; 32];
    point[0] = 1;
    point
};

fn rewrite<T: Document>(document: &mut Signed<T>, edit: &dyn Fn(&mut Vec<u8>)) -> Option<()> {
    *document = Signed::from_bytes(edited(document.bytes().to_vec(), edit)).ok()?;
    Some(())
}

/// Edits the bytes of one document of the evidence. `None` if they then do not decode.
type Rewrite = fn(&mut Evidence, &dyn Fn(&mut Vec<u8>)) -> Option<()>;

const DOCUMENTS: [(&str, Rewrite); 11] = [
    (Certificate::TAG, |e, edit| rewrite(&mut e.certificates[0], edit)),
    (Certificate::TAG, |e, edit| rewrite(&mut e.certificates[1], edit)),
    (Certificate::TAG, |e, edit| rewrite(&mut e.certificates[2], edit)),
    (Charter::TAG, |e, edit| rewrite(&mut e.charter, edit)),
    (Offer::TAG, |e, edit| rewrite(&mut e.agreement.as_mut().unwrap().offer, edit)),
    (Acceptance::TAG, |e, edit| rewrite(&mut e.agreement.as_mut().unwrap().acceptance, edit)),
    (Proposal::TAG, |e, edit| rewrite(&mut e.contract.proposal, edit)),
    (Grant::TAG, |e, edit| rewrite(&mut e.contract.grant, edit)),
    (Permit::TAG, |e, edit| rewrite(e.contract.permit.as_mut().unwrap(), edit)),
    (Receipt::TAG, |e, edit| rewrite(e.contract.receipt.as_mut().unwrap(), edit)),
    (Received::TAG, |e, edit| rewrite(e.contract.received.as_mut().unwrap(), edit)),
];

fn with_certificate(certificate: Signed<Certificate>) -> Result<(), String> {
    verdict(&edited(SOUND.evidence(), |evidence| evidence.certificates.push(certificate)))
}

#[test]
fn a_change_to_any_byte_of_any_document_is_refused() {
    let sound = SOUND.evidence();
    for (tag, rewrite) in DOCUMENTS {
        let length = std::cell::Cell::new(0);
        rewrite(&mut sound.clone(), &|bytes| length.set(bytes.len())).unwrap();
        assert!(length.get() > 100, "{tag}");
        for index in 0..length.get() {
            for mask in [0x01, 0x80, 0xff] {
                let mut evidence = sound.clone();
                let decodes = rewrite(&mut evidence, &|bytes| bytes[index] ^= mask).is_some();
                assert!(!decodes || evidence.verify().is_err(), "{tag}: byte {index} xor {mask:#x}");
            }
        }
    }
}

/// A document's id leaves out its signature, so every link still holds.
#[test]
fn every_signature_is_checked() {
    for (tag, rewrite) in DOCUMENTS {
        let mut evidence = SOUND.evidence();
        rewrite(&mut evidence, &|bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 1).unwrap();
        assert_eq!(verdict(&evidence), Err(format!("the signature on {tag} is wrong")));
    }
}

#[test]
fn a_signature_has_no_second_form() {
    let order = hex::decode("edd3f55c1a631258d69cf7a2def9de1400000000000000000000000000000010").unwrap();
    let add_order_to_s = |bytes: &mut Vec<u8>| {
        let (s, mut carry) = (bytes.len() - 32, 0);
        for (byte, term) in bytes[s..].iter_mut().zip(&order) {
            [*byte, carry] = (u16::from(*byte) + u16::from(*term) + u16::from(carry)).to_le_bytes();
        }
    };
    let mut evidence = SOUND.evidence();
    rewrite(&mut evidence.contract.grant, &add_order_to_s).unwrap();
    assert_eq!(verdict(&evidence), Err("the signature on intertie/grant/1 is wrong".into()));
}

#[test]
fn each_document_comes_from_its_rightful_site() {
    const WRONG: [(&str, Party); 5] = [
        (Acceptance::TAG, NORTH),
        (Grant::TAG, NORTH),
        (Permit::TAG, SOUTH),
        (Receipt::TAG, NORTH),
        (Received::TAG, SOUTH),
    ];
    for signers in WRONG.chunks(1) {
        refused(Recipe { signers, ..SOUND }, &format!("{} is signed by the wrong site", signers[0].0));
    }
}

#[test]
fn each_working_key_needs_its_certificate_and_older_ones_stay_good() {
    const ROTATED: [(&str, Party); 7] = [
        (Offer::TAG, Party { serial: 5, ..NORTH }),
        (Acceptance::TAG, Party { serial: 5, ..SOUTH }),
        (Proposal::TAG, Party { serial: 5, ..NORTH }),
        (Grant::TAG, Party { serial: 5, ..SOUTH }),
        (Permit::TAG, Party { serial: 5, ..NORTH }),
        (Receipt::TAG, Party { serial: 5, ..SOUTH }),
        (Received::TAG, Party { serial: 5, ..NORTH }),
    ];
    for signers in ROTATED.chunks(1) {
        let (tag, party) = signers[0];
        let mut evidence = Recipe { signers, ..SOUND }.evidence();
        assert_eq!(verdict(&evidence), Err(format!("no certificate covers the key that signed {tag}")));
        evidence.certificates.push(party.certificate());
        assert_eq!(verdict(&evidence), Ok(()), "{tag}");
    }
}

#[test]
fn a_root_key_signs_no_daily_business() {
    let mut evidence = SOUND.evidence();
    evidence.contract.grant = SOUTH.root().sign(Grant::clone(&evidence.contract.grant));
    assert_eq!(verdict(&evidence), Err("no certificate covers the key that signed intertie/grant/1".into()));
}

#[test]
fn the_highest_serial_gives_a_sites_name() {
    let mut evidence = SOUND.evidence();
    evidence.certificates.insert(0, Party { name: "boreal", serial: 2, ..NORTH }.certificate());
    assert_eq!(evidence.verify().unwrap().name(NORTH.id()), Some(&name("boreal")));
}

#[test]
fn a_serial_has_one_certificate() {
    assert_eq!(with_certificate(NORTH.certificate()), Ok(()));
    let rival = Party { name: "boreal", ..NORTH }.certificate();
    assert_eq!(with_certificate(rival), Err("two certificates have the same serial".into()));
}

#[test]
fn a_working_keys_serial_is_not_zero() {
    let zero = Party { serial: 0, ..NORTH }.certificate();
    assert_eq!(with_certificate(zero), Err("a working key's serial counts from 1".into()));
}

/// The root secret serves as a working key here, so that the signature holds and only the serial is wrong.
#[test]
fn a_root_key_signs_with_serial_zero() {
    let as_working = |secret| RootKey::from_secret(&secret).certify(name("root"), 1, &secret, START);
    let reason = Err("a root key must sign with serial 0".into());
    let body = Certificate::clone(&Party { serial: 2, ..NORTH }.certificate());
    assert_eq!(with_certificate(as_working([NORTH.seed; 32]).sign(body)), reason);

    let mut evidence = SOUND.evidence();
    evidence.charter = as_working(VO_SECRET).sign(Charter::clone(&evidence.charter));
    assert_eq!(verdict(&evidence), reason);
}

#[test]
fn weak_keys_and_points_off_the_curve_are_refused() {
    let reason = Err("a public key is weak or not on the curve".into());
    for key in [WEAK, edited(WEAK, |point| point[0] = 2)] {
        let body = Certificate { name: name("north"), serial: 2, key, issued: START };
        assert_eq!(with_certificate(NORTH.root().sign(body)), reason);
    }

    let mut certificate = NORTH.certificate();
    let under_weak_root = |bytes: &mut Vec<u8>| {
        bytes[Certificate::TAG.len() + 1..][..32].copy_from_slice(&WEAK);
        bytes.truncate(bytes.len() - 64);
        bytes.extend([WEAK, [0; 32]].concat());
    };
    rewrite(&mut certificate, &under_weak_root).unwrap();
    assert_eq!(with_certificate(certificate), reason);
}

#[test]
fn an_invitation_is_signed_by_the_key_of_its_own_certificate() {
    let verdict = |party: Party| party.key().sign(invitation()).verify().map_err(|error| error.to_string());
    assert_eq!(verdict(SOUTH), Ok(()));
    assert_eq!(verdict(EAST), Err("intertie/invitation/1 is signed by the wrong site".into()));
    let reason = "no certificate covers the key that signed intertie/invitation/1";
    assert_eq!(verdict(Party { serial: 3, ..SOUTH }), Err(reason.into()));
}
