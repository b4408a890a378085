//! A Hub on the loopback address, which serves one folder as the model `owner/model`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

pub const MODEL: &str = "owner/model";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    method: String,
    pub path: String,
    /// By their names in lower case.
    headers: BTreeMap<String, String>,
}

pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    pub ending: Ending,
}

/// How much of a reply is sent.
#[derive(Clone, Copy)]
pub enum Ending {
    Whole,
    /// Nothing, and the connection stays open.
    Silence,
    /// At most this much of the body, and then the connection stays open.
    StallAfter(usize),
    /// The same, and then it closes.
    CloseAfter(usize),
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn downloads_weights(&self) -> bool {
        self.method == "GET" && self.path.ends_with(".safetensors")
    }

    fn read(connection: impl Read) -> Option<Self> {
        let mut lines = BufReader::new(connection).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let headers =
            lines.filter_map(|it| it.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
        Some(Self { method: words.next()?, path: words.next()?, headers: headers.collect() })
    }
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, headers: BTreeMap::new(), body: Vec::new(), ending: Ending::Whole }
    }

    pub fn redirect(to: String) -> Self {
        Self::status(307).with("location", to)
    }

    /// What the Hub answers, if `folder` is the model.
    pub fn from_folder(folder: impl AsRef<Path>, request: &Request) -> Self {
        let reply = |status| Self::status(status).with("x-repo-commit", COMMIT);
        let Ok(contents) = fs::read(folder.as_ref().join(request.path.rsplit('/').next().unwrap())) else {
            return reply(404).with("x-error-code", "EntryNotFound");
        };
        let (etag, len) = (format!("\"{}\"", etag_of(&contents)), contents.len());
        let start = request.header("range").map(|it| it["bytes=".len()..it.len() - 1].parse::<usize>().unwrap());
        let reply = match start {
            Some(start) => reply(206).with("content-range", format!("bytes {start}-{}/{len}", len - 1)),
            None => reply(200),
        };
        Self { body: contents[start.unwrap_or(0)..].to_vec(), ..reply.with("etag", etag) }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    fn send(self, request: &Request, mut connection: impl Read + Write) -> io::Result<()> {
        let len = match self.ending {
            Ending::StallAfter(len) | Ending::CloseAfter(len) => len.min(self.body.len()),
            _ => self.body.len(),
        };
        if !matches!(self.ending, Ending::Silence) {
            let headers = String::from_iter(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
            let (status, whole) = (self.status, self.body.len());
            write!(connection, "HTTP/1.1 {status} \r\n{headers}content-length: {whole}\r\nconnection: close\r\n\r\n")?;
            connection.write_all(if request.method == "HEAD" { &[] } else { &self.body[..len] })?;
            connection.flush()?;
        }
        if matches!(self.ending, Ending::Silence | Ending::StallAfter(_)) {
            io::copy(&mut connection, &mut io::sink())?;
        }
        Ok(())
    }
}

pub fn etag_of(contents: &[u8]) -> String {
    format!("{:040x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(contents))
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_with(None, answer)
    }

    pub fn start_with(tls: Option<ServerConfig>, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        trait Connection: Read + Write {}
        impl<T: Read + Write> Connection for T {}

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (log, tls) = (requests.clone(), tls.map(Arc::new));
        let serve = move |socket| {
            let mut connection: Box<dyn Connection> = match tls.clone() {
                Some(tls) => Box::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket)),
                None => Box::new(socket),
            };
            if let Some(request) = Request::read(&mut connection) {
                log.lock().unwrap().push(request.clone());
                // The client may leave early.
                _ = answer(&request).send(&request, connection);
            }
        };
        thread::spawn(move || {
            thread::scope(|scope| listener.incoming().flatten().for_each(|socket| _ = scope.spawn(|| serve(socket))))
        });
        Self { url, requests }
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().split_off(0)
    }
}
