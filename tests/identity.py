"""An OIDC provider on loopback, with one client."""

import base64
import json
import time
from urllib.parse import parse_qsl, unquote_plus

from joserfc import jwt
from joserfc.jwk import RSAKey
from kafka_rig import Request, WebServer

SECRET = "hunter2 +/:é"


class Post(Request):
    """Its body is in `body`."""

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


class IdentityProvider(WebServer):
    """Its tokens are signed, and last `seconds`. With `down`, it answers 503."""

    def __init__(self, seconds=3600):
        super().__init__(self._answer)
        self.RequestHandlerClass = Post
        self.seconds, self.down, self.issued = seconds, False, []
        self._key = RSAKey.generate_key(2048, {"kid": "only"})
        self.keys = {"keys": [self._key.as_dict(private=False)]}
        self.settings = {
            "oauth_token_url": f"http://{self.host}/token",
            "oauth_client_id": "memetag",
            "oauth_client_secret": SECRET,
            "oauth_audience": "kafka",
        }

    def _answer(self, request):
        form = dict(parse_qsl(request.body.decode()))
        login = base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()
        client, secret = map(unquote_plus, login.split(":"))
        if self.down:
            return request.reply(503)
        if (client, secret, form["grant_type"]) != ("memetag", SECRET, "client_credentials"):
            refusal = {"error": "invalid_client", "error_description": f"{secret} is wrong"}
            return request.reply(401, json.dumps(refusal).encode())
        now = int(time.time())
        claims = {"sub": client, "aud": form.get("audience"), "iat": now}
        claims["exp"] = now + self.seconds + 1
        self.issued.append(jwt.encode({"alg": "RS256", "kid": "only"}, claims, self._key))
        answer = {"access_token": self.issued[-1], "expires_in": self.seconds}
        return request.reply(200, json.dumps(answer).encode())
