-- Written by the release with schema version 1, and dumped. By payload: 1 published, 2 retrying, 3 held, 4 dead,
-- 5 held, 6 scheduled, 7 held, 8 corrected, 9 discarded, 10 pending. Only the time of 2's next attempt was moved since.
DELETE FROM outbox.control;
CREATE TABLE public.events (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    topic text,
    aggregate text,
    body json,
    urgency integer,
    not_before timestamp with time zone,
    sent_at timestamp with time zone,
    seq bigint
);
CREATE SEQUENCE public.outbox_position_445a5f26
    START WITH 1000000000
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.outbox_position_445a5f26 OWNED BY public.events.seq;
ALTER TABLE ONLY public.events ALTER COLUMN seq SET DEFAULT nextval('public.outbox_position_445a5f26'::regclass);
INSERT INTO public.events VALUES ('95e51f89-73e0-4409-9d46-39990c85eb69', 'later', 'r', '2', NULL, NULL, NULL, 1000000001);
INSERT INTO public.events VALUES ('5bcd0e28-1bc2-4655-81bc-9032661ac91f', 'ok', 'r', '3', NULL, NULL, NULL, 1000000002);
INSERT INTO public.events VALUES ('4008395e-ff45-4326-b093-c20f142678e1', 'ok', 'd', '4', 300, NULL, NULL, 1000000003);
INSERT INTO public.events VALUES ('939ef8f1-3aa0-4f5e-ad83-1f5f33eacd37', 'ok', 'd', '5', NULL, NULL, NULL, 1000000004);
INSERT INTO public.events VALUES ('363eabfd-d924-41e9-b028-b5aaf8012bd6', 'ok', 's', '6', NULL, '2999-01-01 00:00:00+00', NULL, 1000000005);
INSERT INTO public.events VALUES ('ca51f0be-7b6b-4722-9976-a39311bc34dd', 'ok', 's', '7', NULL, NULL, NULL, 1000000006);
INSERT INTO public.events VALUES ('6def6bb4-3acd-4549-a1dc-15f041627c02', 'typo', 'c', '8', NULL, NULL, NULL, 1000000007);
INSERT INTO public.events VALUES ('28ced237-889a-4152-bab8-e59449bbf5d7', 'junk', 'x', '9', NULL, NULL, NULL, 1000000008);
INSERT INTO public.events VALUES ('c67fcea2-0291-4543-a290-5bf44eebbc34', 'ok', 'x', '10', NULL, NULL, NULL, 1000000009);
INSERT INTO public.events VALUES ('a548dbba-d15b-4691-a0a3-39822da79dd5', 'ok', 'p', '1', NULL, NULL, '2027-01-02 10:06:25.361569+00', 1000000000);
SELECT pg_catalog.setval('public.outbox_position_445a5f26', 1000000009, true);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
CREATE INDEX outbox_pending_445a5f26 ON public.events USING btree (seq) WHERE (sent_at IS NULL);
CREATE INDEX outbox_pending_by_key_445a5f26 ON public.events USING btree (hashtextextended(aggregate, (0)::bigint), seq) WHERE ((sent_at IS NULL) AND (aggregate IS NOT NULL));
CREATE TRIGGER outbox_wake_relay AFTER INSERT ON public.events FOR EACH STATEMENT EXECUTE FUNCTION outbox.wake_relay();
GRANT USAGE ON SEQUENCE public.outbox_position_445a5f26 TO PUBLIC;
INSERT INTO outbox.control (only_row, adopted, revision) VALUES (true, 'public.events', 2);
INSERT INTO outbox.discarded (number, id, discarded_at, discarded_by, attempts, reason, last_error, original) OVERRIDING SYSTEM VALUE VALUES (1, 1000000008, '2027-01-02 10:06:25.43332+00', 'postgres', 1, 'returned', 'returned by the broker: 312 NO_ROUTE', '{"id":"28ced237-889a-4152-bab8-e59449bbf5d7","topic":"junk","aggregate":"x","body":9,"urgency":null,"not_before":null,"sent_at":null,"seq":1000000008}');
INSERT INTO outbox.failures VALUES (1000000003, 7390361731925160568, -3078449930769799686, 1, NULL, '2027-01-02 10:06:25.359031+00', 0, false, 'invalid', 'priority: 300 is not from 0 to 255', 'events', 'ok', NULL, NULL);
INSERT INTO outbox.failures VALUES (1000000007, 3196765187257078989, -5952140469177200326, 0, '2027-01-02 10:06:25.411046+00', '2027-01-02 10:06:25.359031+00', 0, false, 'returned', 'returned by the broker: 312 NO_ROUTE', 'events', 'ok', NULL, 'ok');
INSERT INTO outbox.failures VALUES (1000000008, -6920887271478713886, -474845166489675639, 1, NULL, '2027-01-02 10:06:25.359031+00', 0, true, 'returned', 'returned by the broker: 312 NO_ROUTE', 'events', 'junk', NULL, NULL);
INSERT INTO outbox.failures VALUES (1000000001, -903891116856249952, -168927352392137145, 1, '2999-01-01 00:00:00+00', '2027-01-02 10:06:25.359031+00', 0, false, 'returned', 'returned by the broker: 312 NO_ROUTE', 'events', 'later', NULL, NULL);
SELECT pg_catalog.setval('outbox.discarded_number_seq', 1, true);
SELECT pg_catalog.setval('outbox.messages_id_seq', 1, false);
