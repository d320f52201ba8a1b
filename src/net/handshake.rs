//! Both ends prove that they know the token, before anything else is read.
//!
//! ```text
//! listener: magic, version, nonce
//! dialler:  magic, version, nonce, proof
//! listener: proof, or zeros to refuse
//! ```
//!
//! A proof is an HMAC of the prover's side and both nonces. Every message has a fixed size, and a
//! listener shows nothing derived from the token to an unproven peer. One that has run out of
//! descriptors sends [`NO_ROOM`] in place of either of its messages.

use std::io::{self, Read, Write};
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::gate::{Guard, Verdict};
use super::stream::Stream;
use super::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::id::random_bytes;
use crate::protocol::VERSION;

const MAGIC: &[u8; 6] = b"dista\0";
const PREFIX_BYTES: usize = MAGIC.len() + 2;
const GREETING_BYTES: usize = PREFIX_BYTES + 16;
const PROOF_BYTES: usize = 32;
const NO_ROOM: &[u8; PROOF_BYTES] = b"dista has too many open files.\r\n";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

type Greeting = [u8; GREETING_BYTES];

#[derive(Clone, Copy)]
enum Side {
    Listener,
    Dialler,
}

fn greeting() -> Greeting {
    let mut greeting: Greeting = random_bytes();
    greeting[..MAGIC.len()].copy_from_slice(MAGIC);
    greeting[MAGIC.len()..PREFIX_BYTES].copy_from_slice(&VERSION.to_le_bytes());
    greeting
}

fn proof(token: &Token, prover: Side, listener: &[u8], dialler: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(token.secret()).expect("HMAC takes any key");
    mac.chain_update([prover as u8])
        .chain_update(listener)
        .chain_update(dialler)
}

/// Shakes hands with the listener called `peer`. Leaves a read timeout on `stream`.
pub(crate) fn dial(mut stream: &Stream, token: &Token, peer: &str) -> Result<()> {
    let broken = |cause: io::Error| match cause.kind() {
        io::ErrorKind::WouldBlock => Error::io(peer, "it does not answer as dista does"),
        io::ErrorKind::UnexpectedEof => Error::io(peer, "it hung up, and may not be dista"),
        _ => Error::io(peer, cause),
    };
    let no_room = || Error::io(peer, "it has too many open files; raise its `ulimit -Hn`");
    stream
        .set_read_timeout(Some(HANDSHAKE_TIMEOUT))
        .map_err(broken)?;
    let (ours, mut theirs) = (greeting(), [0; GREETING_BYTES]);
    stream.read_exact(&mut theirs).map_err(broken)?;
    if NO_ROOM.starts_with(&theirs) {
        return Err(no_room());
    }
    if !theirs.starts_with(MAGIC) {
        return Err(Error::config(format!(
            "what listens at {peer} is not dista"
        )));
    }
    let version = u16::from_le_bytes([theirs[MAGIC.len()], theirs[MAGIC.len() + 1]]);
    if version != VERSION {
        let text = format!(
            "{peer} speaks version {version} of dista's protocol and this process speaks \
             {VERSION}; build both with one release of dista"
        );
        return Err(Error::new(ErrorKind::Mismatch, text));
    }

    let our_proof = proof(token, Side::Dialler, &theirs, &ours)
        .finalize()
        .into_bytes();
    let sent = stream.write_all(&[&ours[..], &our_proof].concat());
    let mut their_proof = [0; PROOF_BYTES];
    // A listener that has hung up may have said why.
    let received = stream.read_exact(&mut their_proof);
    if their_proof == *NO_ROOM {
        return Err(no_room());
    }
    sent.and(received).map_err(broken)?;
    let expected = proof(token, Side::Listener, &theirs, &ours);
    expected.verify_slice(&their_proof).map_err(|_| {
        let text = format!(
            "{peer} has another token than the one in {}; copy dista/token from the config folder \
             of the head's host (~/.config), or give every process the same DISTA_TOKEN",
            token.source
        );
        Error::new(ErrorKind::Unauthorized, text)
    })
}

/// Admits those who prove the token, and passes them to `admit`.
pub(crate) struct TokenGuard<F> {
    pub(crate) token: Token,
    pub(crate) admit: F,
}

impl<F: FnMut(Stream) + Send + 'static> Guard for TokenGuard<F> {
    type Visit = Greeting;

    const OPENING_BYTES: usize = GREETING_BYTES + PROOF_BYTES;
    const NO_ROOM: Option<&[u8]> = Some(NO_ROOM);

    fn greet(&mut self, mut stream: &Stream) -> io::Result<Greeting> {
        let ours = greeting();
        stream.write_all(&ours).map(|()| ours)
    }

    fn judge(&mut self, ours: &Greeting, opening: &[u8], mut stream: &Stream) -> Verdict {
        let prefix = &opening[..opening.len().min(PREFIX_BYTES)];
        if !ours.starts_with(prefix) {
            return Verdict::Reject;
        }
        if opening.len() < Self::OPENING_BYTES {
            return Verdict::Undecided;
        }
        let (theirs, their_proof) = opening.split_at(GREETING_BYTES);
        let expected = proof(&self.token, Side::Dialler, ours, theirs);
        if expected.verify_slice(their_proof).is_err() {
            let _ = stream.write_all(&[0; PROOF_BYTES]);
            return Verdict::Reject;
        }
        let our_proof = proof(&self.token, Side::Listener, ours, theirs)
            .finalize()
            .into_bytes();
        stream
            .write_all(&our_proof)
            .map_or(Verdict::Reject, |()| Verdict::Admit)
    }

    fn admit(&mut self, stream: Stream, _: Vec<u8>) {
        (self.admit)(stream);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (Stream, Stream) {
        let (near, far) = UnixStream::pair().unwrap();
        (Stream::Unix(near), Stream::Unix(far))
    }

    #[test]
    fn only_the_exact_answer_to_this_challenge_is_admitted() {
        let mut guard = TokenGuard {
            token: Token::random(),
            admit: drop,
        };
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (near, _far) = pair();
            let challenge = guard.greet(&near).unwrap();
            let theirs = greeting();
            let proof = proof(&guard.token, Side::Dialler, &challenge, &theirs);
            let mut opening = [&theirs[..], &proof.finalize().into_bytes()].concat();

            let part = &opening[..random.usize(..opening.len())];
            assert_eq!(guard.judge(&challenge, part, &near), Verdict::Undecided);
            assert_eq!(guard.judge(&challenge, &opening, &near), Verdict::Admit);
            assert_eq!(
                guard.judge(&greeting(), &opening, &near),
                Verdict::Reject,
                "replayed"
            );
            let byte = random.usize(..opening.len());
            opening[byte] ^= 1 << random.u32(..8);
            assert_eq!(
                guard.judge(&challenge, &opening, &near),
                Verdict::Reject,
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_dialler_says_when_the_listener_hangs_up() {
        let (near, far) = pair();
        far.shutdown(std::net::Shutdown::Write);
        let error = dial(&near, &Token::random(), "there").unwrap_err();
        assert_eq!(error.to_string(), "there: it hung up, and may not be dista");
    }

    #[test]
    fn a_dialler_refuses_another_version_and_a_listener_without_the_token() {
        let mut newer = greeting();
        newer[MAGIC.len()] += 1;
        for (opening, kind) in [
            (newer, ErrorKind::Mismatch),
            (greeting(), ErrorKind::Unauthorized),
        ] {
            let (near, far) = pair();
            (&far)
                .write_all(&[&opening[..], &[7; PROOF_BYTES]].concat())
                .unwrap();
            assert_eq!(
                dial(&near, &Token::random(), "there").unwrap_err().kind(),
                kind
            );
        }
    }
}
