//! The names of a VO's people.
//!
//! A charter is part of every contract and goes to every host, so the names in it are *sealed*: they are encrypted with a
//! key that only the VO's vouching sites have. One name at one site is always sealed to the same text, so a site finds its
//! user by sealing that user's name.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use intertie_protocol::{Charter, Feature, Hash, Message, Person, Signed, SiteId, VoId, codec};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

use super::Vos;
use crate::context::Context;
use crate::facts::Fact;
use crate::peers::Peers;
use crate::records::Record;

const SEALED: &str = "sealed:";

struct Seal {
    cipher: LessSafeKey,
    nonces: hmac::Key,
}

impl Seal {
    fn new(key: [u8; 32]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        let cipher = UnboundKey::new(&CHACHA20_POLY1305, hmac::sign(&key, b"cipher").as_ref())
            .expect("it has 32 bytes");
        Self {
            cipher: LessSafeKey::new(cipher),
            nonces: hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&key, b"nonces").as_ref()),
        }
    }

    /// Seals a person's name. The nonce follows from the name, so no two names share a nonce. `*` names nobody, and stays as
    /// it is. So does a name from the first release that would be too long once sealed.
    fn close(&self, person: &mut Person) {
        if person.user == "*" || person.user.starts_with(SEALED) || person.user.len() > Person::LONGEST_NAME {
            return;
        }
        let digest = hmac::sign(&self.nonces, &codec::encode(person));
        let nonce: [u8; NONCE_LEN] = *digest.as_ref().first_chunk().expect("a digest is longer");
        let mut bytes = person.user.clone().into_bytes();
        let sealed = self.cipher.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(person.site.0),
            &mut bytes,
        );
        sealed.expect("a name is short");
        person.user = format!("{SEALED}{}", STANDARD_NO_PAD.encode([&nonce[..], &bytes].concat()));
    }

    /// Decrypts a person's name. A name that this key has not sealed stays as it is.
    fn open(&self, person: &mut Person) {
        let read = || {
            let mut bytes = STANDARD_NO_PAD.decode(person.user.strip_prefix(SEALED)?).ok()?;
            let (nonce, rest) = bytes.split_first_chunk_mut()?;
            let name = self
                .cipher
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(person.site.0), rest)
                .ok()?;
            String::from_utf8(name.into()).ok()
        };
        if let Some(name) = read() {
            person.user = name;
        }
    }
}

fn people(charter: &mut Charter) -> impl Iterator<Item = &mut Person> {
    charter.groups.iter_mut().flat_map(|group| group.members.iter_mut().chain(&mut group.managers))
}

/// Derives the key for people's names from the VO's key, so that a keeper that has only its keys left can read the charter
/// that a partner returns.
fn key_from(secret: [u8; 32]) -> [u8; 32] {
    Hash::of(&codec::encode(&("intertie/people-key/1", secret))).0
}

impl Vos {
    fn people_key(&self, vo: VoId) -> Option<[u8; 32]> {
        self.all.get(&vo).and_then(|known| known.secret.map(key_from).or(known.people_key))
    }

    /// Returns the charter with its people's names decrypted, as far as this site has the key for them.
    pub(crate) fn opened(&self, charter: &Signed<Charter>) -> Charter {
        let mut opened = Charter::clone(charter);
        if let Some(seal) = self.people_key(charter.vo()).map(Seal::new) {
            people(&mut opened).for_each(|person| seal.open(person));
        }
        opened
    }

    /// Returns the ways in which a charter of this VO may name the user: in plain text, and sealed if this site has the key.
    pub(crate) fn spellings(&self, vo: VoId, site: SiteId, user: &str) -> Vec<Person> {
        // A sealed name is public, and must not serve as the name of a user.
        if user.starts_with(SEALED) {
            return vec![];
        }
        let plain = Person { site, user: user.into() };
        let Some(seal) = self.people_key(vo).map(Seal::new) else { return vec![plain] };
        let mut sealed = plain.clone();
        seal.close(&mut sealed);
        vec![plain, sealed]
    }

    /// Seals the names in a charter that is about to be signed. If a vouching site lacks the feature for that, the names are
    /// opened instead, since that site could not find its users among sealed names.
    pub(super) fn seal_people(&self, peers: &Peers, charter: &mut Charter, secret: [u8; 32]) {
        let can_open =
            |site: &SiteId| *site == self.me || peers.has_feature((*site, *site), Feature::SealedPeople);
        let (seal, all_can) = (Seal::new(key_from(secret)), charter.vouchers.iter().all(can_open));
        people(charter).for_each(|person| if all_can { seal.close(person) } else { seal.open(person) });
    }

    pub(super) fn send_people_key(
        &self,
        cx: &mut Context,
        peers: &Peers,
        to: SiteId,
        charter: &Signed<Charter>,
    ) {
        let is_due = charter.keeper == self.me
            && charter.vouchers.contains(&to)
            && peers.has_feature((to, to), Feature::SealedPeople);
        if let Some(key) = self.people_key(charter.vo()).filter(|_| is_due) {
            cx.send(to, Message::PeopleKey(charter.vo(), key));
        }
    }

    pub(crate) fn on_people_key(&mut self, cx: &mut Context, from: SiteId, vo: VoId, key: [u8; 32]) {
        // The charter that came before the key may have been lost, and the VO may have changed its keeper.
        if self.charter(vo).is_none_or(|charter| charter.keeper != from) {
            return;
        }
        if self.vo_mut(vo).people_key.replace(key) != Some(key) {
            cx.write(Record::PeopleKey(vo, key));
            cx.note(Fact::PeopleOpened(vo));
        }
    }
}
