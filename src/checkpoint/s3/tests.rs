//! Faults come from a mock on loopback. Signatures and TLS are left to a real MinIO.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::settings::tests::given;
use super::{S3, Timeouts};
use crate::checkpoint::{Checkpoints, LABEL, Label};

const QUICK: Timeouts = Timeouts {
    stall: Duration::from_millis(400),
    backoff: Duration::from_millis(1),
    ..Timeouts::DEFAULT
};
/// More than sockets buffer, and than ureq reads unless told to.
const LARGE_BYTES: usize = 12 << 20;
const NEXT: Label = Label {
    serial: LABEL.serial + 1,
    ..LABEL
};

#[derive(Clone, Copy)]
enum Fault {
    Refuse(u16, &'static str),
    /// Neither reads nor answers.
    Stall,
    /// Hangs up in the middle of the answer.
    Cut,
    /// Answers well, in pieces that together take longer than a stall.
    Dawdle,
}

/// A store that meets each request with the next fault, and works once there is none.
struct Mock {
    checkpoints: Checkpoints,
    faults: Sender<Fault>,
    requests: Receiver<String>,
}

impl Mock {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (faults, next_fault) = unbounded();
        let (seen, requests) = unbounded();
        thread::spawn(move || {
            let mut objects = HashMap::new();
            let mut stalled = Vec::new();
            for client in listener.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(client);
                let lines = reader.by_ref().lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                seen.send(head[0].clone()).unwrap();
                match next_fault.try_recv().ok() {
                    Some(Fault::Stall) => stalled.push(reader),
                    fault => answer(reader, &head, fault, &mut objects),
                }
            }
        });
        let variables = [
            ("AWS_ENDPOINT_URL", endpoint.as_str()),
            ("AWS_ACCESS_KEY_ID", "hush-key"),
            ("AWS_SECRET_ACCESS_KEY", "hush-secret"),
            ("AWS_SESSION_TOKEN", "hush-token"),
        ];
        let s3 = S3::open("bucket//jobs/", &given(&variables), QUICK).unwrap();
        Self {
            checkpoints: Checkpoints(Box::new(s3)),
            faults,
            requests,
        }
    }

    /// Runs `work` against `faults`, which must all fire. Also gives the number of requests.
    fn under<T>(&self, faults: &[Fault], work: impl Fn(&Checkpoints) -> T) -> (T, usize) {
        for &fault in faults {
            self.faults.send(fault).unwrap();
        }
        let result = work(&self.checkpoints);
        assert!(self.faults.is_empty());
        (result, self.requests.try_iter().count())
    }
}

fn answer(
    mut client: BufReader<TcpStream>,
    head: &[String],
    fault: Option<Fault>,
    objects: &mut HashMap<String, Vec<u8>>,
) {
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
    let (method, path) = head[0].split_once('?').unwrap().0.split_once(' ').unwrap();
    let mut body = vec![0; header("content-length: ").map_or(0, |bytes| bytes.parse().unwrap())];
    match (header("expect: "), fault) {
        (Some(_), Some(Fault::Refuse(..))) => body.clear(),
        (Some(_), _) => client
            .get_ref()
            .write_all(b"HTTP/1.1 100 Continue\r\n\r\n")
            .unwrap(),
        (None, _) => {}
    }
    client.read_exact(&mut body).unwrap();
    let (status, page) = match (fault, method) {
        // As S3 does, it quotes the request.
        (Some(Fault::Refuse(status, code)), _) => (
            status,
            format!("<Code>{code}</Code><Message>{}</Message>", head[0]).into_bytes(),
        ),
        (_, "PUT") => {
            objects.insert(path.into(), body);
            (200, vec![])
        }
        (_, "GET") => objects
            .get(path)
            .map_or((404, vec![]), |object| (200, object.clone())),
        _ => (objects.remove(path).map_or(404, |_| 204), vec![]),
    };
    let head = format!(
        "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n\
         location: /elsewhere?\r\nx-amz-bucket-region: eu-west-1\r\n\r\n",
        page.len()
    );
    let response = [head.as_bytes(), &page].concat();
    let mut client = client.into_inner();
    match fault {
        Some(Fault::Cut) => client.write_all(&response[..response.len() - 1]).unwrap(),
        Some(Fault::Dawdle) => {
            for piece in response.chunks(response.len() / 12) {
                thread::sleep(QUICK.stall / 8);
                client.write_all(piece).unwrap();
            }
        }
        _ => client.write_all(&response).unwrap(),
    }
}

#[test]
fn objects_are_flat_under_the_prefix_and_signed_with_the_session() {
    let Mock {
        checkpoints,
        requests,
        ..
    } = Mock::start();
    assert!(requests.is_empty());
    checkpoints.write(&LABEL, b"state").unwrap();
    let request = requests.recv().unwrap();
    assert!(
        request.starts_with("PUT /bucket/jobs/actor-7-2.checkpoint?"),
        "{request}"
    );
    assert!(
        request.contains("X-Amz-Security-Token=hush-token"),
        "{request}"
    );
    assert!(!request.contains("hush-secret"));
    checkpoints.delete(7, 2).unwrap();
    checkpoints.delete(7, 2).unwrap();
    assert!(
        checkpoints
            .read(&LABEL)
            .unwrap_err()
            .to_string()
            .ends_with("404 Not Found")
    );
}

#[test]
fn what_passes_is_retried() {
    let mock = Mock::start();
    let faults = [
        Fault::Refuse(500, "InternalError"),
        Fault::Refuse(503, "SlowDown"),
        Fault::Stall,
        Fault::Cut,
    ];
    assert_eq!(
        mock.under(&faults, |s3| s3.write(&LABEL, b"state")),
        (Ok(()), 5)
    );
    assert_eq!(
        mock.under(&faults, |s3| s3.read(&LABEL)),
        (Ok(b"state".into()), 5)
    );
    let faults = [Fault::Refuse(400, "RequestTimeout")];
    assert_eq!(mock.under(&faults, |s3| s3.delete(7, 2)), (Ok(()), 2));
}

#[test]
fn the_rest_is_a_clear_error_and_the_last_good_checkpoint_stays() {
    let mock = Mock::start();
    mock.checkpoints.write(&LABEL, b"good").unwrap();
    mock.requests.recv().unwrap();
    let denied = "answered 403 AccessDenied; check the credentials, their rights and the clock";
    let moved = "answered 307 Moved; the bucket's AWS_REGION is eu-west-1";
    for (fault, attempts, cause) in [
        (Fault::Refuse(403, "AccessDenied"), 1, denied),
        (Fault::Refuse(307, "Moved"), 1, moved),
        (Fault::Refuse(404, "\x1b[2J"), 1, "answered 404 Not Found"),
        (
            Fault::Refuse(500, "InternalError"),
            5,
            "answered 500 InternalError, after 5 attempts",
        ),
        (
            Fault::Refuse(503, "SlowDown"),
            5,
            "answered 503 SlowDown, after 5 attempts",
        ),
        (Fault::Stall, 5, "timed out, after 5 attempts"),
    ] {
        let (result, requests) = mock.under(&vec![fault; attempts], |s3| s3.write(&NEXT, b"next"));
        let file = "s3://bucket/jobs/actor-7-3.checkpoint";
        let expected = format!("cannot write checkpoint {file}: S3 {cause}");
        assert_eq!(
            (result.unwrap_err().to_string(), requests),
            (expected, attempts)
        );
    }
    assert_eq!(mock.checkpoints.read(&LABEL).unwrap(), b"good");
}

#[test]
fn a_large_state_may_be_slow_and_hears_why_it_is_refused() {
    let mock = Mock::start();
    let state = vec![7; LARGE_BYTES];
    let write = |s3: &Checkpoints| s3.write(&LABEL, &state);
    let (refused, requests) = mock.under(&[Fault::Refuse(403, "AccessDenied")], write);
    assert!(
        refused
            .unwrap_err()
            .to_string()
            .contains("403 AccessDenied")
            && requests == 1
    );
    assert_eq!(mock.under(&[Fault::Stall], write), (Ok(()), 2));
    assert!(mock.under(&[Fault::Dawdle], |s3| s3.read(&LABEL)) == (Ok(state), 1));
}

#[test]
fn a_prefix_cannot_climb_out_of_its_bucket() {
    assert!(
        S3::open("bucket/../other", &given(&[]), QUICK)
            .err()
            .unwrap()
            .contains("..")
    );
}

#[test]
#[ignore = "needs MinIO: set AWS_ENDPOINT_URL, the AWS keys and DISTA_TEST_BUCKET"]
fn a_real_store_keeps_checkpoints_and_checks_who_asks() {
    let endpoint = env::var("AWS_ENDPOINT_URL").expect("this test never goes to Amazon");
    let bucket = env::var("DISTA_TEST_BUCKET").unwrap();
    let place = format!("{bucket}/{}/a b+c%/é", fastrand::u64(..));
    let checkpoints = Checkpoints::open(&format!("s3://{place}")).unwrap();
    let mut large = vec![0; LARGE_BYTES];
    fastrand::fill(&mut large);
    for state in [&[][..], b"state", &large] {
        checkpoints.write(&LABEL, state).unwrap();
        assert!(checkpoints.read(&LABEL).unwrap() == state);
    }

    let error_with = |changed: &str, value: &str| {
        let environment = |name: &str| {
            if name == changed {
                Some(value.into())
            } else {
                env::var(name).ok()
            }
        };
        let s3 = S3::open(&place, &environment, Timeouts::DEFAULT).unwrap();
        Checkpoints(Box::new(s3))
            .write(&LABEL, &large[1..])
            .unwrap_err()
            .to_string()
    };
    let error = error_with("AWS_SECRET_ACCESS_KEY", "wrong");
    assert!(error.contains("403 SignatureDoesNotMatch"), "{error}");
    if endpoint.starts_with("https") && env::var("AWS_CA_BUNDLE").is_ok() {
        let error = error_with("AWS_CA_BUNDLE", "");
        assert!(
            error.contains("certificate") && !error.contains("attempts"),
            "{error}"
        );
    }
    assert!(checkpoints.read(&LABEL).unwrap() == large);

    checkpoints.delete(LABEL.actor, LABEL.serial).unwrap();
    checkpoints.delete(LABEL.actor, LABEL.serial).unwrap();
    assert!(
        checkpoints
            .read(&LABEL)
            .unwrap_err()
            .to_string()
            .ends_with("404 NoSuchKey")
    );
}
