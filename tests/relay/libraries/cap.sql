CREATE SCHEMA cap;
CREATE TABLE cap.published (
    "Id" bigint PRIMARY KEY, "Version" varchar(20) NOT NULL, "Name" varchar(200) NOT NULL, "Content" text,
    "Retries" integer NOT NULL, "Added" timestamp NOT NULL, "ExpiresAt" timestamp, "StatusName" varchar(50) NOT NULL
);
-- The service runs in Tokyo.
INSERT INTO cap.published
SELECT id, version, 'fee.charged',
       json_build_object('Headers', json_build_object('cap-msg-id', id::text, 'cap-corr-id', NULL, 'cap-delaytime', delay),
                         'Value', id),
       retries, local + added::interval, local + expires::interval, status
FROM (VALUES (1, 'v1', 'Succeeded', 0, '-1h', NULL, '23h'),
             (2, 'v1', 'Scheduled', 0, '0', NULL, NULL),
             (3, 'v7', 'Scheduled', 0, '0', NULL, NULL),
             (4, 'v1', 'Scheduled', 0, '-3h', '1.02:00:00', NULL),
             (5, 'v1', 'Delayed', 0, '-2h', '01:00:00', '-1h'),
             (6, 'v1', 'Queued', 0, '-2h', '01:59:00', '-1min'),
             (7, 'v1', 'Delayed', 0, '0', '01:00:00', '1h'),
             (8, 'v1', 'Failed', 49, '-1h', NULL, NULL),
             (9, 'v1', 'Failed', 50, '-1h', NULL, '14d')) v (id, version, status, retries, added, delay, expires),
     (SELECT now() AT TIME ZONE 'Asia/Tokyo') clock (local);
