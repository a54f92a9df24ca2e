CREATE TABLE outbox (
    id bigserial PRIMARY KEY, messageid varchar(255) NOT NULL UNIQUE, topic varchar(255), messagetype varchar(32),
    "timestamp" timestamptz, correlationid varchar(255), replyto varchar(255), contenttype varchar(128),
    partitionkey varchar(128), workflowid varchar(255), jobid varchar(255), dispatched timestamptz, headerbag text,
    body text, source varchar(255), type varchar(255), dataschema varchar(255), subject varchar(255),
    traceparent varchar(255), tracestate varchar(255), baggage text, dataref varchar(255), causationid varchar(255),
    specversion varchar(255)
);
INSERT INTO outbox (messageid, dispatched, correlationid, replyto, contenttype, headerbag, body, topic, messagetype, "timestamp", source, type)
SELECT *, 'fee.charge', 'MT_COMMAND', '2027-01-01Z', 'urn:fees', 'fees.charge'
FROM (VALUES ('m1', now(), '', '', 'application/json', '{}', '1'),
             ('m2', NULL, 'c2', 'replies', 'application/json', '{"region":"west"}', '2'),
             ('m3', NULL, '', '', NULL, '{}', 'three')) v;
