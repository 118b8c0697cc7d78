import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.*;
import javax.security.auth.callback.*;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.*;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Plug-ins that make Apache Kafka refuse what managed services refuse. */
public class Managed {
    /** The start of a topic's name chooses the service. */
    public static class Policy implements CreateTopicPolicy {
        public void validate(RequestMetadata topic) {
            String name = topic.topic();
            topic.configs().forEach((config, value) -> {
                if (name.startsWith("cloud.") && config.equals("max.message.bytes") && Long.parseLong(value) > 8388608)
                    throw new PolicyViolationException(
                        "Config property '" + config + "' with value '" + value + "' exceeded max limit of 8388608.");
                if (name.startsWith("serverless.") && !Set.of("cleanup.policy", "retention.ms").contains(config))
                    throw new InvalidConfigurationException("Can't alter topic configuration " + config);
                if (name.startsWith("plain.") && value.equals("compact"))
                    throw new PolicyViolationException("No compaction on this plan");
            });
        }

        public void configure(Map<String, ?> configs) {}

        public void close() {}
    }

    /** Checks the signature, the audience and the expiry as Kafka does, and wants one extension. */
    public static class Oidc extends OAuthBearerValidatorCallbackHandler {
        public void handle(Callback[] callbacks) throws java.io.IOException, UnsupportedCallbackException {
            if (callbacks[0] instanceof OAuthBearerExtensionsValidatorCallback extensions
                    && !"lkc-1".equals(extensions.inputExtensions().map().get("logicalCluster")))
                extensions.error("logicalCluster", "unknown");
            else
                super.handle(callbacks);
        }
    }

    /** Takes a signed request to connect, from one key in one region. It checks no signature. */
    public static class Iam implements AuthenticateCallbackHandler {
        public void handle(Callback[] callbacks) {
            if (!(callbacks[0] instanceof OAuthBearerValidatorCallback login))
                return;
            String token = login.tokenValue();
            String url = URLDecoder.decode(new String(Base64.getUrlDecoder().decode(token)), StandardCharsets.UTF_8);
            if (url.matches(".*Action=kafka-cluster:Connect.*Credential=MADEUPKEY/\\d+/eu-west-1/.*Signature=.*"))
                login.token(new BasicOAuthBearerToken(token, Set.of(), System.currentTimeMillis() + 900_000, "iam", null));
            else
                login.error("invalid_token", null, null);
        }

        public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

        public void close() {}
    }
}
