"""When a token is fetched, and which settings would expose one."""

import asyncio
from types import SimpleNamespace

import pytest
from identity import IdentityProvider

from memetag.models.errors import SetupError
from memetag.stream import tokens
from memetag.stream.settings import KafkaSettings, OAuthSettings

CLIENT = {"oauth_client_id": "memetag", "oauth_client_secret": "hunter2"}
OIDC = {"oauth_token_url": "https://login.example/token", **CLIENT}
BEARER = {"kafka_sasl_mechanism": "OAUTHBEARER", "kafka_tls": True}


def test_a_token_is_shared_renewed_early_and_kept_through_an_outage(monkeypatch):
    with IdentityProvider(seconds=100) as provider:

        def token_at(second):
            monkeypatch.setattr(tokens, "time", SimpleNamespace(monotonic=lambda: second))
            return asyncio.run(tokens.from_oidc(OAuthSettings(**provider.settings)).get())

        assert [token_at(0), token_at(49)] == provider.issued * 2
        assert token_at(50) == provider.issued[1]
        provider.down = True
        assert token_at(149) == provider.issued[1]
        with pytest.raises(SetupError, match="answers 503"):
            token_at(150)
        assert len(provider.paths) == 3  # it rests after a failure
        provider.down = False
        assert token_at(152) == provider.issued[2]


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (BEARER, "--oauth-token-url or --kafka-aws-region"),
        ({**BEARER, **CLIENT}, "Give all of"),
        ({**BEARER, **OIDC, "kafka_tls": False}, "add --kafka-tls"),
        ({**BEARER, **OIDC, "oauth_token_url": "http://localhost.example/token"}, "use https"),
        ({**BEARER, **OIDC, "oauth_token_url": "https://a:b@login.example"}, "oauth_token_url"),
        ({**BEARER, **OIDC, "kafka_sasl_extensions": "lkc-1"}, "kafka_sasl_extensions"),
        ({"kafka_aws_region": "eu-west-1"}, "--kafka-sasl-mechanism OAUTHBEARER"),
    ],
)
def test_a_login_that_is_incomplete_or_exposed_is_refused(given, fix):
    with pytest.raises(ValueError, match=fix):
        KafkaSettings(**given)
